package qos

import (
	"testing"
	"time"
)

const target = 4 * time.Millisecond

func TestWindowOnTheLimitPassesAndOneMoreLateRequestFailsIt(t *testing.T) {
	for percentile, allowed := range map[float64]uint64{50: 5000, 90: 1000, 99: 100, 99.9: 10, 99.99: 1, 100: 0} {
		tally := New(percentile, target)
		tally.Count(0, 10000, 10000-allowed)
		tally.Count(Window, 10000, 10000-allowed-1)
		if counted, missed := tally.Windows(); counted != 2 || missed != 1 {
			t.Errorf("p%v: %d of %d windows missed, want 1 of 2", percentile, missed, counted)
		}
	}
}

func TestShare(t *testing.T) {
	tally := New(99, target)
	if got := tally.Share(); got != 1 {
		t.Errorf("empty tally: %v, want 1", got)
	}
	for due, latency := range map[time.Duration]time.Duration{
		Window - 1:  target, // answered in the next window, counted in the first
		Window:      target + 1,
		10 * Window: time.Millisecond, // after empty windows
	} {
		tally.Due(due)
		tally.Answered(due, latency)
	}
	tally.Due(4 * Window) // never answered
	if got := tally.Share(); got != 0.5 {
		t.Errorf("two good windows, one late and one unfinished: %v, want 0.5", got)
	}
	tally.Count(0, 6, 6)
	if got := tally.Late(); got != 0.2 {
		t.Errorf("one late and one unfinished of ten: %v, want 0.2", got)
	}
}
