// Package pmu names the hardware events that tailor counts.
package pmu

// Event is one hardware event.
type Event int

// The events, most useful first.
const (
	Cycles Event = iota
	Instructions
	CacheMisses
	RefCycles
	Branches
	BranchMisses
	L1DMisses
	L1IMisses
	MicroOps
	Events // how many there are
)

var names = [Events]string{
	"cycles", "instructions", "cache_misses", "ref_cycles", "branches", "branch_misses",
	"l1d_misses", "l1i_misses", "micro_ops",
}

func (e Event) String() string { return names[e] }

// Counts holds a count for each event that was measured. An event is absent, never zero, where the
// CPU lacks it; the zero value has none.
type Counts struct {
	values  [Events]float64
	present uint16
}

// Set records a count.
func (c *Counts) Set(e Event, count float64) {
	c.values[e] = count
	c.present |= 1 << e
}

// Get returns a count and whether it was measured.
func (c *Counts) Get(e Event) (count float64, present bool) {
	return c.values[e], c.present&(1<<e) != 0
}

// Ratio returns one count over another, if both were measured and the second is not zero.
func (c *Counts) Ratio(of, per Event) (ratio float64, present bool) {
	numerator, ok := c.Get(of)
	if !ok || c.values[per] == 0 {
		return 0, false
	}
	return numerator / c.values[per], true
}
