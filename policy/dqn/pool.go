package dqn

import (
	"time"

	"tailor/internal/hist"
	"tailor/internal/pmu"
	"tailor/policy"
)

// tailMarks are the fractions of the target at which a pool counts slower requests. Those below 1
// tell how close lateness is long before any request is late.
var tailMarks = [...]float64{0.15, 0.3, 0.5, 0.7, 0.85, 1}

const halfMark, nearMark, closeMark, lateMark = 2, 3, 4, len(tailMarks) - 1

// What a pool sums.
const (
	sumSeconds = iota
	sumArrivals
	sumFinished
	sumCPU     // seconds
	sumWait    // seconds
	sumLatency // in targets
	sumWorst   // each interval's longest latency, in targets, times its requests
	sumCycles
	sumInstructions
	sumOver // the first of one sum for each of tailMarks
	sums    = sumOver + len(tailMarks)
)

// pool holds fading sums over recent intervals.
type pool [sums]float64

// span says how far back a pool reaches: at least its shortest time, and longer when traffic is too
// sparse to give the requests that it wants.
type span struct {
	shortest, longest time.Duration
	requests          float64
}

func (p *pool) add(interval *pool, reach span, rate float64) {
	memory := min(max(reach.requests/(rate+1e-9), reach.shortest.Seconds()), reach.longest.Seconds())
	kept := memory / (memory + interval[sumSeconds])
	for i := range p {
		// Sums that only fade would turn denormal, and slow.
		if p[i] = p[i]*kept + interval[i]; p[i] < 1e-20 {
			p[i] = 0
		}
	}
}

// read makes the pool hold one interval of a service.
func (p *pool) read(service *policy.Service, bad, total float64, elapsed time.Duration, inFlightBefore int) {
	seconds := elapsed.Seconds()
	*p = pool{sumSeconds: seconds, sumCPU: service.CPU * seconds, sumWait: service.Wait * seconds}
	if instructions, ok := service.Counters.Get(pmu.Instructions); ok {
		p[sumInstructions] = instructions
		p[sumCycles], _ = service.Counters.Get(pmu.Cycles)
	}
	if service.Target.MaxLoss > 0 {
		p[sumArrivals], p[sumFinished] = total, max(total-bad, 0)
		for mark := range tailMarks {
			p[sumOver+mark] = bad
		}
		return
	}
	p[sumArrivals], p[sumFinished] = max(total+float64(service.InFlight-inFlightBefore), 0), total

	perTarget, mark, slower := 1/float64(service.Target.Latency), 0, total
	for bucket, n := range service.Latency.All() {
		latency := float64(hist.Lower(bucket)) * perTarget
		for ; mark < lateMark && latency >= tailMarks[mark]; mark++ {
			p[sumOver+mark] = slower
		}
		slower -= float64(n)
		p[sumLatency] += float64(n) * min(latency, 10)
		p[sumWorst] = total * min(latency, 2)
	}
	p[sumOver+lateMark] = bad
}

func (p *pool) perSecond(sum int) float64 { return p[sum] / (p[sumSeconds] + 1e-9) }

// perRequest is safe for an empty pool.
func (p *pool) perRequest(sum int) float64 { return p[sum] / max(p[sumFinished], 1) }

// cpi returns the cycles for an instruction, or 0 without a PMU.
func (p *pool) cpi() float64 { return p[sumCycles] / max(p[sumInstructions], 1) }
