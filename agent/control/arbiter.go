package control

import (
	"time"

	"tailor/policy"
)

const (
	// demandMemory smooths each service's need, so that noise does not pass cores to and fro.
	demandMemory = 2 * time.Second
	// challengerDiscount makes a service that wants a core be clearly needier than the one holding it.
	challengerDiscount = 0.7
)

// arbiter trims the services' wishes to what the host has: by priority, then by need.
type arbiter struct {
	cores, ways int
	domains     int
	demand      []float64 // CPUs that each service used or waited for
}

func newArbiter(plan *Plan) *arbiter {
	return &arbiter{
		cores: len(plan.Topology) - plan.BatchFloor, ways: plan.Cache.reservable(),
		domains: len(plan.Cache.Domains), demand: make([]float64, len(plan.Services)),
	}
}

func (a *arbiter) track(obs *policy.Observation) {
	weight := min(float64(obs.Elapsed)/float64(demandMemory), 1)
	for i := range obs.Services {
		if service := &obs.Services[i]; !service.Stale {
			a.demand[i] += weight * (wanted(service) - a.demand[i])
		}
	}
}

// wanted estimates the CPUs that a service would use. A deep queue of threads says little about how
// many more would drain it, so waiting counts for no more than running.
func wanted(service *policy.Service) float64 {
	return service.CPU + min(service.Wait, max(service.CPU, 1))
}

func (a *arbiter) fitCores(obs *policy.Observation, next *policy.Allocation, causes []Reason) {
	cores := func(share policy.Share) int { return share.Cores }
	a.trim(obs, next, causes, a.cores, policy.Share{Cores: 1}, cores, func(int) bool { return true })
}

// fitWays works domain by domain, since services compete for ways only where they run together.
func (a *arbiter) fitWays(obs *policy.Observation, next *policy.Allocation, causes []Reason, runsIn func(service, domain int) bool) {
	ways := func(share policy.Share) int { return share.Ways }
	for domain := range a.domains {
		a.trim(obs, next, causes, a.ways, policy.Share{Ways: 1}, ways, func(i int) bool { return runsIn(i, domain) })
	}
}

// trim takes one unit at a time from the weakest claim until the total fits or all are at their minimum.
func (a *arbiter) trim(obs *policy.Observation, next *policy.Allocation, causes []Reason,
	capacity int, unit policy.Share, amount func(policy.Share) int, competes func(int) bool,
) {
	excess := -capacity
	for i, share := range next.Services {
		if competes(i) {
			excess += amount(share)
		}
	}
	for ; excess > 0; excess-- {
		weakest, weakestClaim := -1, claim{}
		for i, share := range next.Services {
			service := &obs.Services[i]
			if !competes(i) || amount(share) <= amount(service.Min) {
				continue
			}
			// The constant shares an idle host out evenly.
			own := claim{service.Priority, (a.demand[i] + 0.1) / float64(amount(share))}
			if amount(share) > amount(service.Share) {
				own.need *= challengerDiscount
			}
			if weakest < 0 || own.weakerThan(weakestClaim) {
				weakest, weakestClaim = i, own
			}
		}
		if weakest < 0 {
			return
		}
		share := &next.Services[weakest]
		share.Cores, share.Ways = share.Cores-unit.Cores, share.Ways-unit.Ways
		if amount(*share) < amount(obs.Services[weakest].Share) && causes[weakest] != ReasonReleased {
			causes[weakest] = ReasonContended
		}
	}
}

type claim struct {
	priority int
	need     float64
}

func (c claim) weakerThan(other claim) bool {
	if c.priority != other.priority {
		return c.priority < other.priority
	}
	return c.need < other.need
}
