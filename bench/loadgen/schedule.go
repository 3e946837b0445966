package loadgen

import (
	"fmt"
	"iter"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"
)

const (
	// maxRate is far beyond what one generator can send, and keeps the gaps above the clock's resolution.
	maxRate = 1e6
	// maxLength keeps the sum of the phases from overflowing.
	maxLength = 1000 * time.Hour
)

// Phase is a stretch of load whose rate, in requests a second, moves in a straight line.
type Phase struct {
	From, To float64
	Length   time.Duration
}

// Steady returns a phase with one rate.
func Steady(rate float64, length time.Duration) Phase { return Phase{rate, rate, length} }

// Schedule is a run's phases in order.
type Schedule []Phase

// ParseSchedule reads steps and ramps such as "200:5s,200-1500:10s".
func ParseSchedule(text string) (Schedule, error) {
	var schedule Schedule
	for part := range strings.SplitSeq(text, ",") {
		rates, length, _ := strings.Cut(part, ":")
		from, to, ramp := strings.Cut(rates, "-")
		if !ramp {
			to = from
		}
		phase := Phase{From: parseRate(from), To: parseRate(to)}
		phase.Length, _ = time.ParseDuration(strings.TrimSpace(length))
		if phase.From < 0 || phase.To < 0 || phase.Length <= 0 || phase.Length > maxLength {
			return nil, fmt.Errorf("bad phase %q: write RATE:DURATION or FROM-TO:DURATION, such as 200:5s,200-1500:10s, with rates up to %.0f",
				part, maxRate)
		}
		schedule = append(schedule, phase)
	}
	return schedule, nil
}

// parseRate returns -1 for anything but a rate.
func parseRate(text string) float64 {
	if rate, err := strconv.ParseFloat(strings.TrimSpace(text), 64); err == nil && rate >= 0 && rate <= maxRate {
		return rate
	}
	return -1
}

// String returns the text that ParseSchedule reads.
func (s Schedule) String() string {
	parts := make([]string, len(s))
	for i, phase := range s {
		parts[i] = strconv.FormatFloat(phase.From, 'f', -1, 64)
		if phase.To != phase.From {
			parts[i] += "-" + strconv.FormatFloat(phase.To, 'f', -1, 64)
		}
		parts[i] += ":" + phase.Length.String()
	}
	return strings.Join(parts, ",")
}

// Length returns how long the schedule lasts.
func (s Schedule) Length() time.Duration {
	var sum time.Duration
	for _, phase := range s {
		sum += phase.Length
	}
	return sum
}

// Arrivals yields the times of a Poisson process that follows the schedule. A ramp is drawn at its
// highest rate and thinned.
func (s Schedule) Arrivals(seed uint64) iter.Seq[time.Duration] {
	return func(yield func(time.Duration) bool) {
		random := rand.New(rand.NewPCG(seed, 0))
		var start time.Duration
		for _, phase := range s {
			peak, length := max(phase.From, phase.To), phase.Length.Seconds()
			for t := random.ExpFloat64() / peak; t < length; t += random.ExpFloat64() / peak {
				rate := phase.From + (phase.To-phase.From)*t/length
				if random.Float64()*peak < rate && !yield(start+time.Duration(t*float64(time.Second))) {
					return
				}
			}
			start += phase.Length
		}
	}
}
