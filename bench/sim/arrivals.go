package sim

import (
	"math"
	"math/rand/v2"
	"time"

	"gonum.org/v1/gonum/stat/distuv"

	"tailor/bench/scenario"
)

const never = time.Duration(math.MaxInt64)

// request is one arrival. All its luck is drawn when it arrives, so that every policy meets the very
// same requests.
type request struct {
	due  time.Duration
	luck luck
}

// luck packs a request's random draws.
type luck uint64

const costBits = 12

func (l luck) costRank() int { return int(l % (1 << costBits)) }

// The rest are uniform between 0 and 1.
func (l luck) stall() float64   { return l.field(costBits, 20) }
func (l luck) landing() float64 { return l.field(32, 16) }
func (l luck) wakeup() float64  { return l.field(48, 16) }

func (l luck) field(from, bits uint) float64 {
	return (float64(int(l>>from%(1<<bits))) + 0.5) / float64(int(1)<<bits)
}

// arrivals is a Poisson process of bursts, whose rate changes from segment to segment.
type arrivals struct {
	segments []scenario.Segment
	segment  int
	burst    float64
	source   *rand.PCG
	rng      *rand.Rand
	exact    float64 // next.due, before rounding to nanoseconds
	next     request
}

func newArrivals(segments []scenario.Segment, burst float64, source *rand.PCG) arrivals {
	a := arrivals{segments: segments, burst: max(burst, 1), source: source, rng: rand.New(source)}
	a.advance()
	return a
}

func (a *arrivals) advance() {
	a.next.luck = luck(a.source.Uint64())
	if a.burst > 1 && a.next.due > 0 && a.rng.Float64()*a.burst > 1 {
		return
	}
	// The wait is in expected arrivals, which each segment uses up at its own rate.
	for wait := a.rng.ExpFloat64() * a.burst; a.segment < len(a.segments); a.segment++ {
		segment := &a.segments[a.segment]
		perNanosecond := segment.Rate * 1e-9
		room := (float64(segment.End) - a.exact) * perNanosecond
		if wait < room {
			a.exact += wait / perNanosecond
			a.next.due = time.Duration(a.exact)
			return
		}
		wait, a.exact = wait-room, float64(segment.End)
	}
	a.next.due = never
}

// costs is the distribution of a request's CPU time, in nanoseconds.
type costs struct {
	table    [1 << costBits]float32 // equally likely
	strata   []stratum
	variance float64
}

func newCosts(work *scenario.Work) *costs {
	c := new(costs)
	table, sum := &c.table, 0.0
	heavy := int(math.Round(float64(work.HeavyShare) * float64(len(table))))
	for i := range table {
		rank, of, factor := i, heavy, work.HeavyFactor
		if i >= heavy {
			rank, of, factor = i-heavy, len(table)-heavy, 1
		}
		cost := factor * math.Exp(work.Spread*distuv.UnitNormal.Quantile((float64(rank)+0.5)/float64(of)))
		table[i], sum = float32(cost), sum+cost
	}
	for i := range table {
		table[i] *= float32(float64(work.CPU) * float64(len(table)) / sum)
	}
	c.strata, c.variance = stratify(table[:])
	return c
}
