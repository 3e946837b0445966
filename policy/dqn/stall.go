package dqn

import (
	"time"

	"tailor/policy"
)

const (
	// longestStall is how long a stall may last, besides the time that its requests take to become late.
	longestStall = time.Second
	// At most stalledShare of the time is put down to stalls, and none begins until less than
	// stallArrears of that is outstanding.
	stalledShare, stallArrears = 0.15, 200 * time.Millisecond
	// Lateness is put down to a shrink if the requests arrived within shrinkBlame of it.
	shrinkBlame = 500 * time.Millisecond
)

// stall picks out the intervals in which a healthy service with CPUs to spare suddenly stood still, as in a
// garbage collection or when a hypervisor takes its CPUs, and those in which it caught up. They say nothing
// of the share that it needs, but would look like danger for minutes.
type stall struct {
	ongoing, backlog bool
	outstanding      time.Duration
}

// add reports whether an interval, which the history has yet to take in, is part of a stall.
func (s *stall) add(h *history, interval *pool, obs *policy.Observation, service *policy.Service) bool {
	overdue := max(float64(service.Overdue)-h.parked, 0)
	late := interval[sumOver+lateMark] + overdue
	s.outstanding = max(s.outstanding-time.Duration(stalledShare*float64(obs.Elapsed)), 0)

	usual := h.fast.perRequest(sumOver+lateMark) * interval[sumFinished]
	begins := late >= max(3, 0.4*h.breakingPoint(service), 5*usual) && s.outstanding < stallArrears && h.hadRoom(interval, obs, service)
	// An overloaded service goes on answering while its backlog grows.
	recovering := service.InFlight <= h.inFlight || interval[sumFinished] < interval[sumArrivals]/2
	continues := s.ongoing && s.backlog && late > 0 && recovering && s.outstanding < longestStall+2*service.Target.Latency

	s.ongoing, s.backlog = (begins || continues) && service.Target.MaxLoss == 0 && !service.Overloaded, overdue >= 1
	if s.ongoing {
		s.outstanding += obs.Elapsed
	}
	return s.ongoing
}

// hadRoom reports that neither the load nor the share can explain late requests.
func (h *history) hadRoom(interval *pool, obs *policy.Observation, service *policy.Service) bool {
	utilisation := interval.perSecond(sumArrivals) * h.slow.perRequest(sumCPU) / usableCores(obs, service)
	if h.sinceShrink-obs.Elapsed < shrinkBlame+service.Target.Latency {
		return false
	}
	if !service.Exclusive {
		return utilisation < 0.9
	}
	// A queue on too few cores makes bursts of late requests too, but it shows in the tail first.
	return utilisation < 0.75 && h.slow.perRequest(sumOver+nearMark) < 0.3*service.Target.Budget()
}
