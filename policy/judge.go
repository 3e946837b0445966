package policy

import "time"

// QoSWindow is the stretch of time that meets or misses a target as a whole.
const QoSWindow = 2 * time.Second

// Verdict is how a service did over one or more QoS windows.
type Verdict struct {
	Bad, Total      float64 // as from Service.Bad
	Windows, Missed int
}

// Add takes in other windows.
func (v *Verdict) Add(other Verdict) {
	*v = Verdict{v.Bad + other.Bad, v.Total + other.Total, v.Windows + other.Windows, v.Missed + other.Missed}
}

// BadShare returns the share of requests that were late, or of packets that were lost.
func (v Verdict) BadShare() float64 { return v.Bad / max(v.Total, 1) }

// Judge cuts a service's intervals into QoS windows. The zero value is at the start of a window.
type Judge struct {
	open       Verdict
	elapsed    time.Duration
	overloaded bool
}

// Closes reports whether the next interval will end a window.
func (j *Judge) Closes(elapsed time.Duration) bool { return j.elapsed+elapsed+elapsed/2 >= QoSWindow }

// Add takes in an interval. If that ends a window which had traffic, it returns that window; otherwise
// a Verdict of none.
func (j *Judge) Add(target Target, bad, total float64, overloaded bool, elapsed time.Duration) (closed Verdict) {
	j.open.Add(Verdict{Bad: bad, Total: total})
	j.overloaded = j.overloaded || overloaded
	if !j.Closes(elapsed) {
		j.elapsed += elapsed
		return closed
	}
	if j.open.Total > 0 {
		closed = j.open
		if j.overloaded {
			closed.Bad = closed.Total // those that were timed had queued out of sight first
		}
		if closed.Windows = 1; closed.BadShare() > target.Budget() {
			closed.Missed = 1
		}
	}
	*j = Judge{}
	return closed
}
