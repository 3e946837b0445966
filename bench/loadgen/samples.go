package loadgen

import (
	"math"
	"slices"
	"time"

	"tailor/internal/hist"
)

// exactLimit bounds the memory of a long run.
const exactLimit = 1 << 17

// samples gives exact percentiles for as long as it can keep every duration, and then a histogram's. A
// client that shared the probe's buckets would share, and so hide, their rounding.
type samples struct {
	exact []time.Duration
	all   hist.Histogram
}

func (s *samples) add(d time.Duration) {
	s.all.Add(d)
	if len(s.exact) < exactLimit {
		s.exact = append(s.exact, d)
	}
}

func (s *samples) percentiles() Percentiles {
	n := len(s.exact)
	if n == 0 || uint64(n) < s.all.Count() {
		return percentiles(s.all.Percentile)
	}
	slices.Sort(s.exact)
	return percentiles(func(p float64) time.Duration {
		// In whole thousandths, so that rounding cannot move the rank.
		return s.exact[(n*int(math.Round(10*p))-1)/1000]
	})
}

func percentiles(at func(p float64) time.Duration) Percentiles {
	return Percentiles{InMicros(at(50)), InMicros(at(90)), InMicros(at(99)), InMicros(at(99.9))}
}
