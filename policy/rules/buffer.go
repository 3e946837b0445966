package rules

import (
	"math"
	"time"

	"tailor/policy"
)

// BufferSettings keeps spare cores beside each service's smoothed CPU use, after PerfIso.
type BufferSettings struct {
	Spare  float64       // cores
	Ways   float64       // the share of the cache that the services divide evenly
	Memory time.Duration // of the smoothing
}

// Buffer has settings of our choosing: PerfIso sizes the buffer for each service.
var Buffer = BufferSettings{Spare: 2, Ways: 0.5, Memory: time.Second}

// New implements Settings.
func (s BufferSettings) New(uint64) policy.Policy { return &buffer{BufferSettings: s} }

// Sweep implements Settings.
func (s BufferSettings) Sweep() (all []Settings) {
	for _, s.Spare = range []float64{0.5, 1, 2, 3, 4, 6, 8, 12} {
		for _, s.Ways = range []float64{0.25, 0.5, 0.75} {
			all = append(all, s)
		}
	}
	return all
}

type buffer struct {
	BufferSettings
	use []float64
}

func (*buffer) Interval() time.Duration { return 100 * time.Millisecond }

func (b *buffer) Decide(obs *policy.Observation, next *policy.Allocation) {
	if b.use == nil {
		b.use = make([]float64, len(obs.Services))
		for i := range b.use {
			b.use[i] = obs.Services[i].CPU
		}
	}
	for i := range obs.Services {
		if service := &obs.Services[i]; !service.Stale {
			smooth(&b.use[i], service.CPU, obs.Elapsed, b.Memory)
			next.Services[i] = policy.Share{
				Cores: int(math.Ceil(b.use[i] + b.Spare)),
				Ways:  int(math.Round(b.Ways * float64(obs.Ways) / float64(len(obs.Services)))),
			}
		}
	}
}
