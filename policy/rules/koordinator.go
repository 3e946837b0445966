package rules

import (
	"math"
	"time"

	"tailor/policy"
)

// KoordinatorSettings caps the host's CPU use by confining batch, after Koordinator's CPU suppress.
type KoordinatorSettings struct {
	Threshold float64 // the share of all CPUs that may be in use
	BatchWays float64 // the share of the cache that batch may fill
}

// Koordinator has the published settings.
var Koordinator = KoordinatorSettings{Threshold: 0.65, BatchWays: 0.3}

// koordinatorGrowth is the share of all CPUs that batch may gain in one round.
const koordinatorGrowth = 0.1

// New implements Settings.
func (s KoordinatorSettings) New(uint64) policy.Policy { return &koordinator{KoordinatorSettings: s} }

// Sweep implements Settings.
func (s KoordinatorSettings) Sweep() (all []Settings) {
	for _, s.Threshold = range []float64{0.35, 0.5, 0.65, 0.75, 0.85, 0.95} {
		for _, s.BatchWays = range []float64{0.3, 0.5, 0.75} {
			all = append(all, s)
		}
	}
	return all
}

type koordinator struct {
	KoordinatorSettings
	use   []float64
	batch int // CPUs
}

func (*koordinator) Interval() time.Duration { return time.Second }

func (k *koordinator) Decide(obs *policy.Observation, next *policy.Allocation) {
	if k.use == nil {
		k.use, k.batch = make([]float64, len(obs.Services)), obs.Cores
	}
	budget := k.Threshold*float64(obs.Cores) - obs.OtherCPU
	for i := range obs.Services {
		if !obs.Services[i].Stale {
			k.use[i] = obs.Services[i].CPU
		}
		budget -= k.use[i]
	}
	least := min(2, max(obs.Cores-1, 1))
	k.batch = min(max(int(math.Ceil(budget)), least), k.batch+portion(koordinatorGrowth, obs.Cores))
	next.Overlap = true
	leaveBatch(policy.Share{Cores: k.batch, Ways: portion(k.BatchWays, obs.Ways)}, k.use, obs, next)
}

// portion rounds a share of a total up, but not for the error in a product such as 0.1 × 30.
func portion(share float64, total int) int { return int(math.Ceil(share*float64(total) - 1e-9)) }
