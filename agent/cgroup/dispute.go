package cgroup

import "time"

const (
	firstTruce   = 2 * time.Second
	longestTruce = 5 * time.Minute
	// calm is how long a repair must last for the next overwrite to count as a first one again. It is
	// longer than the kubelet's 10 s between rounds.
	calm = 30 * time.Second
)

// truce keeps tailor from fighting over a cgroup. One overwrite is repaired at once. A writer that
// comes straight back is left to have its way, for twice as long each time.
type truce struct {
	active bool
	length time.Duration
	until  time.Time
}

func (t *truce) update(now time.Time, overwritten bool) {
	if overwritten && !t.active {
		if now.Sub(t.until) > calm {
			t.length = 0
		} else {
			t.length = min(max(2*t.length, firstTruce), longestTruce)
		}
		t.until = now.Add(t.length)
	}
	t.active = now.Before(t.until)
}

// Overwrite is a change that another writer made to a file in tailor's charge. Its value is the one
// that will be restored, and CPUs outside it are no longer used.
type Overwrite struct {
	Path, Value string
	Owner       string // who most likely wrote it
}

// dispute reports the overwritten files of a cgroup. contested says that tailor would now undo a write.
func (m *Manager) dispute(name string, t *truce, contested bool, overwritten []*knob) {
	t.update(m.now(), contested)
	for _, k := range overwritten {
		m.report.Overwrites = append(m.report.Overwrites, Overwrite{k.path, k.value(), owner(name)})
	}
	m.report.Disputed = m.report.Disputed || t.active
}
