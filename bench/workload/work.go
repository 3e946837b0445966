// Package workload is the real work that the benchmarks run: a TCP service and batch jobs.
//
// Work is a count of instructions and memory accesses, never a stretch of wall-clock time, so it slows
// down when it shares a CPU, a cache or memory bandwidth.
package workload

import "time"

const lineSize = 64

// line fills one cache line.
type line struct {
	value uint64
	_     [lineSize - 8]byte
}

// WorkingSet is memory that a program keeps returning to.
type WorkingSet []line

// NewWorkingSet makes a working set of about the given size. Writing to it gives it pages of its own.
func NewWorkingSet(bytes int) WorkingSet {
	set := make(WorkingSet, max(bytes/lineSize, 1))
	for i := range set {
		set[i].value = uint64(i)
	}
	return set
}

// pick returns the line that a random number stands for.
func (s WorkingSet) pick(random uint64) *line { return &s[(random>>32)*uint64(len(s))>>32] }

// Walk takes steps that each load a line and compute from it which line is next, so that no cache miss
// can be hidden. The result serves as the next seed.
//
//go:noinline
func (s WorkingSet) Walk(seed uint64, steps int) uint64 {
	const roundsPerStep = 8
	for step := range steps {
		seed = mix(seed+s.pick(seed).value+uint64(step), roundsPerStep)
	}
	return seed
}

// StepsFor returns how many steps take the given CPU time here, undisturbed and with warm caches.
func (s WorkingSet) StepsFor(cost time.Duration) int {
	const trials, steps = 50, 20_000
	seed, fastest := s.Walk(0, len(s)), time.Hour
	for range trials {
		start := time.Now()
		seed = s.Walk(seed, steps)
		fastest = min(fastest, time.Since(start))
	}
	return int(steps * cost.Seconds() / fastest.Seconds())
}

// mix is arithmetic in which every round needs the one before.
func mix(x uint64, rounds int) uint64 {
	for range rounds {
		x = (x^x>>29)*0x9e3779b97f4a7c15 + 1
	}
	return x
}
