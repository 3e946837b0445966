//go:build guest_pmu

package bpf

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"tailor/internal/pmu"
	"tailor/internal/testenv"
)

// Nine copies of one event do not fit in the PMU at once. The emulator counts one cycle a
// nanosecond, so each copy must still come out as the CPU time.
func TestGuestMultiplexedEventsAreScaled(t *testing.T) {
	testenv.Guest(t)
	var copies []perfEvent
	for event := range pmu.Events {
		copies = append(copies, perfEvent{event: event, kind: unix.PERF_TYPE_HARDWARE, config: unix.PERF_COUNT_HW_CPU_CYCLES})
	}
	group := testenv.Scratch(t)
	counter := track(t, openCounters(t, copies, true), group)
	startScript(t, group, spinScript)
	pollUntil(t, func() string {
		awaitCPU(t, group, 100*time.Millisecond)
		usage := readUsage(counter)
		t.Logf("%+v", usage)
		for event := range pmu.Events {
			count, present := usage.Events.Get(event)
			if !present && counter.owner.events[0].pinned && event > pmu.RefCycles {
				continue
			}
			if complaint := disagreement(fmt.Sprint("copy ", int(event)), time.Duration(count), usage.CPU, 0.1); complaint != "" {
				return complaint
			}
		}
		return ""
	})
}
