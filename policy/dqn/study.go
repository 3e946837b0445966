package dqn

import (
	"math"
	"math/rand/v2"

	"tailor/policy/learner"
)

const (
	// discount looks about a second ahead.
	discount = 0.9
	// temperature is the gap in Q-values over which an action becomes e times less likely to be tried.
	temperature = 0.2
	// Most steps can only hold or grow, and are much alike. They are explored and kept more rarely.
	plainCuriosity, holdKept = 0.1, 0.15
	// lookahead is how many steps of real reward a transition sums before it trusts the network.
	lookahead = 5
)

// Study makes a policy try other actions than its best now and then, and turns what follows into
// transitions to learn from.
type Study struct {
	Random *rand.Rand
	// Curiosity is the chance of trying another action at a step where a shrink is open.
	Curiosity float64
	// Outlook is asked about each service after each interval.
	Outlook func(service int) Outlook
	// Learn is given each transition, whose slices are valid only during the call.
	Learn func(learner.Transition)
}

// trail holds a service's latest decisions, whose consequences are still being summed.
type trail struct {
	pending      [lookahead]decision
	first, count int
}

type decision struct {
	learner.Transition
	kept bool
}

func (t *trail) forget() { t.count = 0 }

func (t *trail) at(i int) *decision { return &t.pending[(t.first+i)%lookahead] }

// step credits earlier decisions with a reward, and returns the action to take in the state reached.
// It overwrites q.
func (s *Study) step(t *trail, state, q []float32, reward float64, open learner.Mask) int {
	plain, curiosity := open&shrinks == 0, s.Curiosity
	if plain {
		curiosity *= plainCuriosity
	}
	best := open.Best(q)
	chosen := best
	if others := open &^ (1 << best); others != 0 && s.Random.Float64() < curiosity {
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
	latest.kept = !plain || chosen != hold || s.Random.Float64() < holdKept
	t.count++
	return chosen
}

var shrinks = func() (mask learner.Mask) {
	for i, a := range actions {
		if a.shrinks() {
			mask |= 1 << i
		}
	}
	return mask
}()
