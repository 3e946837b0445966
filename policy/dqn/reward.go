package dqn

import (
	"math"

	"tailor/policy"
)

// Costs are in units of holding, for one step, as many CPUs as the service typically needs.
var (
	missCost    = 150.0 // of a missed window
	changeCost  = 0.3
	cacheCost   = 0.8 // of keeping the whole L3 from batch
	backlogCost = 1.5
	// unseenWaitCost stands in for lateness where latency cannot be measured.
	unseenWaitCost = 10.0
)

// reward judges the interval that the history has just taken in.
func (h *history) reward(obs *policy.Observation, service *policy.Service) float64 {
	demand, idle := h.demand(&h.slow), float64(obs.WholeCores(service.Share.Cores))
	if service.Exclusive && idle > 0 {
		idle -= demand // it would use those wherever it ran
	}
	cost := idle / (demand + 2*spread(demand))
	if cost > 2 {
		cost = 2 + math.Log(cost-1) // a small service on a huge host must not drown out the rest
	}
	cost += cacheCost * float64(service.Share.Ways) / float64(max(obs.Ways, 1))
	cost += backlogCost * math.Log1p(h.overdue/usableCores(obs, service)+h.now.perRequest(sumLatency)*h.now.perRequest(sumOver+lateMark))
	if service.Approximate || service.Overloaded {
		cost += unseenWaitCost * service.Wait / (service.Wait + service.CPU + 1e-9)
	}
	cost *= float64(obs.Elapsed) / float64(Interval)
	cost += missCost * h.pain
	if h.sinceChange == obs.Elapsed {
		cost += changeCost
	}
	return -cost
}
