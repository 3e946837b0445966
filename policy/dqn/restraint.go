package dqn

import (
	"time"

	"tailor/policy"
	"tailor/policy/learner"
)

const restAfterLoss = 45 * time.Second

// restrain narrows the open actions by rules that hold whatever the network says. Training goes without
// them, so that the network has seen both sides of their lines.
func (h *history) restrain(open learner.Mask, obs *policy.Observation, service *policy.Service) learner.Mask {
	open = h.patient(open, service)
	if !service.Exclusive {
		return h.frugal(open, obs, service)
	}
	overloaded := h.demand(&h.fast) > usableCores(obs, service) && h.recentLate > h.breakingPoint(service)
	if overloaded && open&growsCores != 0 {
		return open & growsCores
	}
	return open
}

// patient has a service that has lately lost packets give its ways back one by one, and slowly. No tail
// warns of a loss, and a cache empties long after it is cut.
func (h *history) patient(open learner.Mask, service *policy.Service) learner.Mask {
	switch {
	case service.Target.MaxLoss == 0 || h.debt < 0.5:
		return open
	case h.sinceChange < restAfterLoss:
		return open &^ shrinksWays
	}
	return open &^ (shrinksWays &^ shortSteps)
}

// frugal narrows a shared service's actions, so that it costs batch no more than the idle class does unless
// it has to.
func (h *history) frugal(open learner.Mask, obs *policy.Observation, service *policy.Service) learner.Mask {
	// One that has missed lately may be at ease only because of its cores.
	atEase := h.fast.perRequest(sumOver+halfMark) < service.Target.Budget() && h.recentLate < h.breakingPoint(service)/4 &&
		h.debt < 0.5 && h.unseen < 0.1 && service.Target.MaxLoss == 0
	// A service that needs batch's last CPU too meets batch whatever is reserved, and reserving crowds all of batch there.
	outgrown := service.Max.Cores == obs.Cores-1 && h.demand(&h.fast) > float64(service.Max.Cores)-0.2
	switch {
	case obs.IdleClass && (outgrown || atEase) && open&shrinksCores != 0:
		return open & shrinksCores
	case !h.inDanger(service):
		return open & (shrinks | 1<<hold)
	case obs.IdleClass && outgrown:
		return open &^ growsCores
	}
	return open
}
