package dqn

import (
	"math/bits"
	"math/rand/v2"

	"tailor/policy/learner"
)

var (
	// discount looks about two seconds ahead.
	discount = 0.95
)

// lookahead is how many steps of real reward a transition sums before it trusts the network.
const lookahead = 5

// Study makes a policy try other actions than its best now and then, and turns what follows into
// transitions to learn from.
type Study struct {
	Random *rand.Rand
	// Curiosity is the chance of a random action at a step where a shrink is open. At the others, which
	// are far more, it is a tenth of that.
	Curiosity float64
	// Learn is given each transition, whose slices are valid only during the call.
	Learn func(learner.Transition)
}

// trail holds a service's latest decisions, whose consequences are still being summed.
type trail struct {
	pending      [lookahead]learner.Transition
	first, count int
}

func (t *trail) forget() { t.count = 0 }

// step credits earlier decisions with a reward, and returns the action to take in the state reached.
func (s *Study) step(t *trail, state []float32, reward float64, open learner.Mask, best int) int {
	chosen, curiosity := best, s.Curiosity
	if open&shrinks == 0 {
		curiosity /= 10
	}
	if s.Random.Float64() < curiosity {
		rest := uint64(open)
		for range s.Random.IntN(bits.OnesCount64(rest)) {
			rest &= rest - 1
		}
		chosen = bits.TrailingZeros64(rest)
	}

	for i := range t.count {
		earlier := &t.pending[(t.first+i)%lookahead]
		// The scale keeps Q-values near 1.
		earlier.Reward += earlier.Discount * float32(reward*(1-discount))
		earlier.Discount *= float32(discount)
	}
	// What follows a random action says nothing of the decisions before it, so they end here.
	for t.count == lookahead || t.count > 0 && chosen != best {
		done := t.pending[t.first]
		done.Next, done.Allowed = state, open
		s.Learn(done)
		t.first, t.count = (t.first+1)%lookahead, t.count-1
	}
	latest := &t.pending[(t.first+t.count)%lookahead]
	*latest = learner.Transition{State: append(latest.State[:0], state...), Action: chosen, Discount: 1}
	t.count++
	return chosen
}

var shrinks = func() (mask learner.Mask) {
	for i, a := range actions {
		if a.cores < 0 || a.ways < 0 {
			mask |= 1 << i
		}
	}
	return mask
}()
