package policy

import "tailor/internal/hist"

// Window pools the measurements of one service over several intervals. The zero value is empty.
type Window struct {
	latency        hist.Histogram
	packets, drops uint64
	stalled        bool
}

// Add pools one more interval.
func (w *Window) Add(m *Measurement) {
	if m.Stale {
		return
	}
	w.latency.Merge(&m.Latency)
	w.packets, w.drops = w.packets+m.Packets, w.drops+m.Drops
	w.stalled = w.stalled || m.stalled()
}

// Reset empties the window.
func (w *Window) Reset() {
	w.latency.Reset()
	w.packets, w.drops, w.stalled = 0, 0, false
}

// Pressure is Service.Pressure over the window.
func (w *Window) Pressure(target Target) float64 {
	return target.pressure(&w.latency, w.packets, w.drops, w.stalled)
}

// Pressure returns the tail latency, or the packet loss, as a multiple of the target; 0 without traffic.
// A service that is too overloaded to be timed counts as at least 2.
func (s *Service) Pressure() float64 {
	return s.Target.pressure(&s.Latency, s.Packets, s.Drops, s.stalled())
}

func (m *Measurement) stalled() bool {
	return m.Overloaded || m.Overdue > 0 && m.Latency.Count() == 0
}

func (t Target) pressure(latency *hist.Histogram, packets, drops uint64, stalled bool) float64 {
	if t.MaxLoss > 0 {
		return float64(drops) / float64(max(packets, 1)) / t.MaxLoss
	}
	pressure := float64(latency.Percentile(t.Percentile)) / float64(t.Latency)
	if stalled {
		return max(pressure, 2)
	}
	return pressure
}
