package agent

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"tailor/agent/monitor"
	"tailor/agent/status"
	"tailor/internal/cgroupfs"
	"tailor/internal/testenv"
)

// BenchmarkSoak has 1,000 service cgroups and 1,000 children of batch come and go under one agent, and
// reports what it holds after the first round and after the last. The BPF maps have room for 256
// services, so a slot that leaked would leave later ones unmeasured and fail the run.
func BenchmarkSoak(b *testing.B) {
	const rounds, atOnce = 20, 50
	var services strings.Builder
	for i := range atOnce {
		fmt.Fprintf(&services, "  - {cgroup: SERVICE/%d, slo: {latency: 4ms}}\n", i)
	}
	r := newRig(b, "batch: [{cgroup: BATCH}]\nservices:\n"+services.String())
	r.script.cores.Store(0)
	r.start()
	all := func(holds func(status.Service) bool) func() bool {
		return func() bool {
			return !slices.ContainsFunc(r.latest.Load().Services, func(s status.Service) bool { return !holds(s) })
		}
	}
	report := func(when string) {
		runtime.GC()
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		descriptors, err := os.ReadDir("/proc/self/fd")
		r.must(err)
		var mapBytes float64
		for _, descriptor := range descriptors {
			if info := read("/proc/self/fdinfo/" + descriptor.Name()); strings.Contains(info, "map_type:") {
				_, rest, _ := strings.Cut(info, "memlock:")
				bytes, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
				r.must(err)
				mapBytes += bytes
			}
		}
		b.ReportMetric(float64(memory.HeapAlloc)/1e6, "heap-MB-"+when)
		b.ReportMetric(float64(len(descriptors)), "descriptors-"+when)
		b.ReportMetric(mapBytes/1e6, "map-MB-"+when)
	}
	for b.Loop() {
		for round := range rounds {
			var groups []*cgroupfs.Scratch
			for i := range atOnce {
				groups = append(groups, testenv.Child(b, r.service, strconv.Itoa(i)), testenv.Child(b, r.batch, fmt.Sprint(round, "-", i)))
			}
			r.until("all are controlled", all(func(s status.Service) bool { return s.State != monitor.Missing && s.Allocation != nil }))
			for _, group := range groups {
				r.must(group.Remove())
			}
			r.until("all are gone", all(func(s status.Service) bool { return s.State == monitor.Missing && s.Allocation == nil }))
			if round == 0 {
				report("first")
			}
		}
		report("last")
	}
}
