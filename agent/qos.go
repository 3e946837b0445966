package agent

import (
	"slices"
	"time"
)

// count adds a second to a service's QoS. Requests that are overdue as a window ends are late, so
// that a stalled service misses.
func (s *service) count() {
	second, target, elapsed := &s.second, s.Target(), time.Duration(s.second.Seconds*float64(time.Second))
	bad, total := float64(second.Drops), float64(second.Packets)
	if target.MaxLoss == 0 {
		bad, total = second.Latency.Above(target.Latency), float64(second.Requests)
	}
	if s.judge.Closes(elapsed) {
		bad, total = bad+float64(second.Overdue), total+float64(second.Overdue)
	}
	window := s.judge.Add(target, bad, total, second.LowerBound, elapsed)
	s.qos.Windows += uint64(window.Windows)
	s.qos.Met += uint64(window.Windows - window.Missed)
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
