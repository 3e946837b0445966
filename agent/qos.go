package agent

import "slices"

// window is a QoS window that is still open.
type window struct{ seconds, bad, total float64 }

// windowSeconds is a little under 2, since a second is never quite one.
const windowSeconds = 1.5

// count adds a second to a service's QoS.
func (s *service) count() {
	w, target := &s.window, s.Target()
	w.seconds += s.second.Seconds
	if target.MaxLoss > 0 {
		w.bad, w.total = w.bad+float64(s.second.Drops), w.total+float64(s.second.Packets)
	} else {
		w.bad, w.total = w.bad+s.second.Latency.Above(target.Latency), w.total+float64(s.second.Requests)
	}
	if w.seconds < windowSeconds {
		return
	}
	overdue := float64(s.second.Overdue)
	if w.total+overdue > 0 {
		s.qos.Windows++
		if w.bad+overdue <= target.Budget()*(w.total+overdue) && !s.second.LowerBound {
			s.qos.Met++
		}
	}
	*w = window{}
}

// tenure counts the seconds in control, and those in which batch did no more than yield.
type tenure struct{ seconds, unreserved int }

// idleEnough reports that the idle class by itself has kept the services within their targets, for at
// least a minute of traffic.
func (t tenure) idleEnough(services []*service) bool {
	const nearlyAll, minute = 0.99, 30
	unproven := func(s *service) bool {
		return s.qos.Windows < minute || float64(s.qos.Met) < nearlyAll*float64(s.qos.Windows)
	}
	return t.seconds > 0 && float64(t.unreserved) >= nearlyAll*float64(t.seconds) && !slices.ContainsFunc(services, unproven)
}
