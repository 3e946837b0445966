package dqn

import (
	"math"
	"math/rand/v2"

	"tailor/policy"
	"tailor/policy/learner"
)

const (
	// discount looks about a second ahead.
	discount = 0.9
	// temperature is the gap in Q-values over which an action becomes e times less likely to be tried.
	temperature = 0.2
	// Most steps can only hold or grow, and are much alike. They are explored and kept more rarely.
	plainCuriosity, holdKept = 0.1, 0.15
	// A step with no choice at all teaches only the worth of its state.
	forcedKept = 0.05
	// lookahead is how many steps of real reward a transition sums before it trusts the network.
	lookahead = 5
)

// Study makes a policy try other actions than its best now and then, and turns what follows into
// transitions to learn from.
type Study struct {
	Random *rand.Rand
	// Curiosity is the chance of trying another action at a step where a shrink is open.
	Curiosity float64
	// Learn is given each transition, whose slices are valid only during the call.
	Learn func(learner.Transition)

	// In a simulator, Outlook is asked about each service after each interval, and Caution stands in for
	// the one that the policy would choose.
	Outlook func(service int) Outlook
	Caution float64
	// On a real host there is no Outlook. The reward is then of what can be observed, only services with
	// slack to spare are explored, and Account is told of each interval of each service: what was withheld
	// from batch, in usual margins, and the QoS window that it ended, if any.
	Account func(withheld float64, window policy.Verdict)
}

// study is best for a policy that learns.
func (p *Policy) study(i int, obs *policy.Observation, open learner.Mask) int {
	s, seat, service := p.Study, p.seats[i], &obs.Services[i]
	explorable, withheld, danger := open, 0.0, 0.0
	if s.Outlook != nil {
		seat.caution = s.Caution
		withheld, danger = s.Outlook(i).costs(obs, service)
	} else {
		withheld, danger = seat.observedCosts(obs, service)
		explorable &= seat.harmless(service)
		s.Account(withheld, seat.verdict)
	}
	p.best(seat, obs, service, open)
	// Shaping by a potential (Ng et al., 1999) leaves the best policy as it was. The network then learns how an
	// action changes the costs, which is small beside how they differ between hosts.
	reward, potential := seat.reward(obs, service, withheld, danger), seat.potential(withheld, danger)
	reward += discount*potential - seat.trail.potential
	seat.trail.potential = potential
	return s.step(&seat.trail, p.state.values, p.q[:], reward, open, explorable)
}

// harmless returns the actions that can be tried on a real service.
func (h *history) harmless(service *policy.Service) learner.Mask {
	switch {
	case h.nearTarget(service) || h.overdue >= 1 || h.unseen > 0.1:
		return 0
	case h.debt > 0.5:
		return ^shrinks
	}
	return shortSteps
}

// trail holds a service's latest decisions, whose consequences are still being summed.
type trail struct {
	pending      [lookahead]decision
	first, count int
	potential    float64 // of the latest state
}

type decision struct {
	learner.Transition
	kept bool
}

func (t *trail) forget() { t.count = 0 }

func (t *trail) at(i int) *decision { return &t.pending[(t.first+i)%lookahead] }

// step credits earlier decisions with a reward, and returns the action to take in the state reached.
// It overwrites q.
func (s *Study) step(t *trail, state, q []float32, reward float64, open, explorable learner.Mask) int {
	plain, curiosity := open&shrinks == 0, s.Curiosity
	if plain {
		curiosity *= plainCuriosity
	}
	best := open.Best(q)
	chosen := best
	if others := explorable &^ (1 << best); others != 0 && s.Random.Float64() < curiosity {
		// Gumbel noise picks by softmax, so the close calls are the ones that get tried.
		for i := range q {
			q[i] -= float32(temperature * math.Log(s.Random.ExpFloat64()))
		}
		chosen = others.Best(q)
	}

	for i := range t.count {
		earlier := t.at(i)
		// The scale keeps Q-values near 1.
		earlier.Reward += earlier.Discount * float32(reward*(1-discount))
		earlier.Discount *= discount
	}
	// What follows a random action says nothing of the decisions before it, so they end here.
	for t.count == lookahead || t.count > 0 && chosen != best {
		if done := t.at(0); done.kept {
			done.Next, done.Allowed = state, open
			s.Learn(done.Transition)
		}
		t.first, t.count = (t.first+1)%lookahead, t.count-1
	}
	latest := t.at(t.count)
	latest.Transition = learner.Transition{State: append(latest.State[:0], state...), Action: chosen, Discount: 1}
	keep := holdKept
	if open == 1<<hold {
		keep = forcedKept
	}
	latest.kept = !plain || chosen != hold || s.Random.Float64() < keep
	t.count++
	return chosen
}

var (
	shrinks      = actionsThat(action.shrinks)
	growsCores   = actionsThat(func(a action) bool { return a.cores > 0 })
	shrinksCores = actionsThat(func(a action) bool { return a.cores < 0 })
	shrinksWays  = actionsThat(func(a action) bool { return a.ways < 0 })
	shortSteps   = actionsThat(func(a action) bool { return math.Abs(a.cores+a.ways) <= oneUnit })
)

func actionsThat(match func(action) bool) (mask learner.Mask) {
	for i, a := range actions {
		if match(a) {
			mask |= 1 << i
		}
	}
	return mask
}
