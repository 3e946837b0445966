package dqn

import (
	"testing"
	"time"

	"tailor/policy"
)

func TestOnlyBriefAndUnexplainedLatenessIsTakenForAStall(t *testing.T) {
	for name, c := range map[string]struct {
		requests, intervals, cores int
		interval                   time.Duration
		stall                      bool
	}{
		"a pause":                       {300, 1, 8, Interval, true},
		"lasting lateness":              {300, 5, 8, Interval, false},
		"a surge":                       {750, 1, 8, Interval, false},
		"after a shrink":                {300, 1, 6, Interval, false},
		"after a shrink, in long steps": {300, 1, 6, time.Second, false},
	} {
		var h history
		obs := oneService(8, true, policy.Share{Cores: 8})
		obs.Elapsed = c.interval
		service := &obs.Services[0]
		pass := func(intervals, requests int, latency time.Duration) {
			for range intervals {
				serve(obs, requests*int(c.interval/Interval), latency)
				service.CPU /= float64(c.interval / Interval)
				h.add(obs, service)
			}
		}
		pass(50, 300, 2*time.Millisecond)
		service.Share.Cores = c.cores
		pass(c.intervals, c.requests, 50*time.Millisecond)
		missed := h.verdict.Missed
		for range 20 {
			pass(1, 300, 2*time.Millisecond)
			missed += h.verdict.Missed
		}
		if forgotten := h.debt == 0 && !h.inDanger(service); forgotten != c.stall || missed != 1 {
			t.Errorf("%s: a debt of %.1f for %d missed windows", name, h.debt, missed)
		}
	}
}
