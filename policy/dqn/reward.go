package dqn

import (
	"math"

	"tailor/policy"
)

// Outlook is what a simulator knows of an interval and the policy cannot see. Rewarding the chance of a
// miss, rather than the rare misses themselves, removes noise that would drown the worth of one core.
type Outlook struct {
	Demand    float64 // the CPUs that the service would use with no interference
	BatchLoss float64 // the CPUs' worth of work that batch does not get done
	Risk      float64 // the chance that a window misses its target
	Excess    float64 // how many times too many requests are late, if too many are
}

// Costs are in units of keeping from batch, for one step, as many spare CPUs as the service typically needs.
const (
	// Risk costs riskCost for each unit while it is below seriousRisk, and less and less beyond.
	riskCost, seriousRisk = 11.0, 0.2
	// Where a miss is certain, these still tell better from worse.
	excessCost             = 0.4
	backlogCost            = 0.7
	changeCost, growthCost = 0.1, 0.6
)

// reward judges the interval that the history has just taken in.
func (h *history) reward(obs *policy.Observation, service *policy.Service, outlook Outlook) float64 {
	// The CPU that batch overlaps at its floor is not batch's, however little the service uses it.
	loss := max(outlook.BatchLoss, float64(min(obs.WholeCores(service.Share.Cores), service.Max.Cores)))
	cost := (loss - outlook.Demand) / (outlook.Demand/4 + 2*spread(outlook.Demand))
	if math.Abs(cost) > 3 {
		// A small service on a huge host must not drown out the rest.
		cost = math.Copysign(3+math.Log(math.Abs(cost)-2), cost)
	}
	cost += riskCost * seriousRisk * math.Log1p(outlook.Risk/seriousRisk)
	cost += excessCost * math.Log(max(outlook.Excess, 1))
	cost += backlogCost * math.Log1p(h.overdue/h.breakingPoint(service))
	if h.sinceChange == obs.Elapsed {
		cost += changeCost
	}
	if h.sinceGrowth == obs.Elapsed {
		cost += growthCost
	}
	return -cost
}
