package papers

import (
	"tailor/policy"
	"tailor/policy/learner"
	"tailor/policy/nn"
)

const (
	rldrmHistory = 40 // intervals of traffic in the state
	rldrmActions = 8
	rldrmMinWays = 2 // for the service and for batch
)

// RLDRM sets the number of ways from the recent traffic, and leaves cores alone. The paper gives its
// network and learning rate; the other hyper-parameters and the reward's constants are ours.
var RLDRM = Preset{
	NewTask: func() Task { return new(rldrm) },
	Learner: learner.Config{
		Shape:        nn.Shape{Inputs: rldrmHistory + 1, Hidden: []int{256, 256}, Actions: rldrmActions, Dueling: true},
		LearningRate: 0.001, BatchSize: 32, Huber: 1, MaxGradient: 40, TargetEvery: 500,
		ReplaySize: 50_000, Alpha: 0.6, Beta: 0.4,
	},
	Discount: 0.9, WarmUp: 1000, ExploreSteps: 5000, FinalExplore: 0.02,
}

type rldrm struct {
	rates   [rldrmHistory]float64 // newest first
	highest float64
}

func (r *rldrm) Observe(state []float32, obs *policy.Observation, service *policy.Service) float64 {
	bad, total := service.Bad()
	copy(r.rates[1:], r.rates[:])
	r.rates[0] = total / max(obs.Elapsed, 1).Seconds()
	r.highest = max(r.highest, r.rates[0])
	for age, rate := range r.rates {
		state[age] = fraction(rate, r.highest)
	}
	ways := float64(service.Share.Ways)
	state[rldrmHistory] = fraction(ways, float64(obs.Ways))

	// Equations 1 to 3.
	switch acceptable := service.Target.Budget() * total; {
	case bad > 100*acceptable:
		return -30 + ways
	case bad > 10*acceptable:
		return -20 + ways
	case bad > acceptable:
		return -10 + ways
	}
	return 5 + float64(obs.Ways) - ways
}

// Act spreads the actions evenly over the ways that the service may have: 2 to 9 of the paper's 11.
func (*rldrm) Act(action int, obs *policy.Observation, service *policy.Service) policy.Share {
	span := max(obs.Ways-2*rldrmMinWays, 0)
	return policy.Share{Cores: service.Share.Cores, Ways: rldrmMinWays + action*span/(rldrmActions-1)}
}
