package learner

const maxActions = 64

// Mask is a set of actions: bit i stands for action i.
type Mask uint64

// AllActions allows everything.
const AllActions = ^Mask(0)

// Has reports whether the action is in the set.
func (m Mask) Has(action int) bool { return m>>action&1 != 0 }

// Best returns the first action of the set with the highest Q-value, or 0 if the set is empty.
func (m Mask) Best(q []float32) int {
	best := -1
	for action, value := range q {
		if m.Has(action) && (best < 0 || value > q[best]) {
			best = action
		}
	}
	return max(best, 0)
}
