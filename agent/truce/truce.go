// Package truce keeps tailor from fighting over a file. One overwrite is repaired at once. A writer
// that comes straight back is left to have its way, for twice as long each time.
package truce

import "time"

const (
	first   = 2 * time.Second
	longest = 5 * time.Minute
	// calm is how long a repair must last for the next overwrite to count as a first one again. It is
	// longer than the kubelet's 10 s between rounds.
	calm = 30 * time.Second
)

// Truce is the state of one dispute. The zero value is peace.
type Truce struct {
	active bool
	length time.Duration
	until  time.Time
}

// Update takes in the result of reading the file back.
func (t *Truce) Update(now time.Time, overwritten bool) {
	if overwritten && !t.active {
		if now.Sub(t.until) > calm {
			t.length = 0
		} else {
			t.length = min(max(2*t.length, first), longest)
		}
		t.until = now.Add(t.length)
	}
	t.active = now.Before(t.until)
}

// Active reports that, as of the last Update, the other writer's value is to stay.
func (t *Truce) Active() bool { return t.active }
