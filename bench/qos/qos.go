// Package qos defines quality of service for the benchmarks and the simulator: the share of
// two-second windows that met the target.
//
// A request belongs to the window in which it was due to be sent, and is late until it has been
// answered within the target, so one that never finishes needs no further call. Windows without a
// request are left out. Times are offsets from the start of the run; nothing here reads a clock.
package qos

import (
	"math"
	"time"

	"tailor/policy"
)

// Window is the stretch of time that meets or misses the target as a whole.
const Window = policy.QoSWindow

// million scales the allowance to a whole number, so that a window exactly on the limit passes.
const million = 1_000_000

// Tally counts the requests of one service.
type Tally struct {
	target    time.Duration
	allowance uint64 // late requests per million that a window may have
	windows   []window
}

type window struct{ due, onTime uint64 }

// New returns an empty tally for a target such as 99 percent within 4 ms.
func New(percentile float64, target time.Duration) *Tally {
	return &Tally{target: target, allowance: uint64(math.Round((1 - percentile/100) * million))}
}

// Due counts a request that was to be sent at the given time.
func (t *Tally) Due(at time.Duration) { t.Count(at, 1, 0) }

// Answered records the latency of a request that Due has counted.
func (t *Tally) Answered(due, latency time.Duration) {
	if latency <= t.target {
		t.Count(due, 0, 1)
	}
}

// Count is Due and Answered in bulk: it adds requests that were due at the given time, and requests
// of that time that were served well.
func (t *Tally) Count(at time.Duration, due, onTime uint64) {
	i := int(at / Window)
	for len(t.windows) <= i {
		t.windows = append(t.windows, window{})
	}
	t.windows[i].due += due
	t.windows[i].onTime += onTime
}

// Windows returns how many windows had a request, and how many of those missed the target.
func (t *Tally) Windows() (counted, missed int) { return t.WindowsBefore(math.MaxInt64) }

// WindowsBefore is Windows for those that had ended by a given time.
func (t *Tally) WindowsBefore(end time.Duration) (counted, missed int) {
	for _, w := range t.windows[:min(int(end/Window), len(t.windows))] {
		if w.due == 0 {
			continue
		}
		counted++
		if (w.due-w.onTime)*million > w.due*t.allowance {
			missed++
		}
	}
	return counted, missed
}

// Late returns the share of all requests that were late. It varies far less between runs than the QoS.
func (t *Tally) Late() float64 {
	var all window
	for _, w := range t.windows {
		all = window{all.due + w.due, all.onTime + w.onTime}
	}
	return float64(all.due-all.onTime) / float64(max(all.due, 1))
}

// Share returns the QoS, from 0 to 1. A run without requests has missed nothing.
func (t *Tally) Share() float64 {
	counted, missed := t.Windows()
	return 1 - float64(missed)/float64(max(counted, 1))
}
