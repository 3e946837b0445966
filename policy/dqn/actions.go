package dqn

import (
	"math"
	"slices"
	"time"

	"tailor/policy"
	"tailor/policy/learner"
)

const (
	// A share can grow at any step but shrink only once in shrinkPeriod, and not for restAfterGrowth after
	// it grew. That bounds churn, and makes each shrink worth enough for the network to tell it from noise.
	shrinkPeriod    = 500 * time.Millisecond
	restAfterGrowth = 2 * time.Second
)

// action changes one resource by a fraction of its scale, and at least by one unit.
type action struct {
	name        string
	cores, ways float64
}

func (a action) shrinks() bool { return a.cores < 0 || a.ways < 0 }

// oneUnit is a fraction that always rounds to the smallest step.
const oneUnit = 1e-9

const hold = 0

var actions = [...]action{
	hold: {name: "hold"},
	{name: "cores+1", cores: oneUnit},
	{name: "cores+15%", cores: 0.15},
	{name: "cores+50%", cores: 0.5},
	{name: "cores+150%", cores: 1.5},
	{name: "cores-1", cores: -oneUnit},
	{name: "cores-8%", cores: -0.08},
	{name: "cores-25%", cores: -0.25},
	{name: "cores-60%", cores: -0.6},
	{name: "ways+1", ways: oneUnit},
	{name: "ways+30%", ways: 0.3},
	{name: "ways-1", ways: -oneUnit},
	{name: "ways-30%", ways: -0.3},
}

// options holds the share that each action leads to.
type options [len(actions)]policy.Share

// list fills in the options and returns those that are open: within limits, distinct, and due.
func (o *options) list(h *history, obs *policy.Observation, service *policy.Service) learner.Mask {
	unit, held := max(obs.Threads, 1), obs.WholeCores(service.Share.Cores)
	demand := h.demand(&h.fast)
	var open learner.Mask
	for i, a := range actions {
		share := service.Share
		switch {
		case a.cores > 0:
			// A shared service may hold nothing yet, so its steps go by its demand.
			share.Cores = held + unit*steps(a.cores*max(float64(held), demand)/float64(unit))
		case a.cores < 0:
			share.Cores = held - unit*steps(-a.cores*float64(held)/float64(unit))
		case a.ways > 0:
			share.Ways += steps(a.ways * float64(obs.Ways))
		case a.ways < 0:
			share.Ways -= steps(-a.ways * float64(share.Ways))
		}
		if share = service.Clamp(share); obs.WholeCores(share.Cores) == held && i != hold {
			share.Cores = o[hold].Cores
		}
		o[i] = share
		starves := service.Exclusive && a.cores < 0 && float64(obs.WholeCores(share.Cores)) < demand
		if !slices.Contains(o[:i], share) && !starves {
			open |= 1 << i
		}
	}
	return open & h.due(obs, service)
}

// due returns the actions that it is time for.
func (h *history) due(obs *policy.Observation, service *policy.Service) learner.Mask {
	due := learner.Mask(1 << hold)
	if h.stall.ongoing {
		return due
	}
	if h.sinceGrowth >= restAfterGrowth && h.age%shrinkPeriod < obs.Elapsed {
		due |= shrinks
	}
	// A shared service has all its CPUs already, so batch loses nothing until latency is near the target.
	if service.Exclusive || h.nearTarget(service) {
		due |= ^shrinks
	}
	return due
}

func steps(size float64) int { return max(int(math.Round(size)), 1) }
