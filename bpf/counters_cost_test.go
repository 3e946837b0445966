package bpf

import (
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"tailor/internal/hist"
)

// BenchmarkCountersTimer gives the median time that one timer interrupt takes from a busy thread.
func BenchmarkCountersTimer(b *testing.B) {
	runs := &openCounters(b, hardwareEvents(), true).rows[1].TimerRuns
	runtime.LockOSThread() // the thread ends with the benchmark
	stayOn(b, 1)
	var gaps hist.Histogram
	for b.Loop() {
		// The interrupt falls within the last two turns of the loop.
		earlier, last := time.Now(), time.Now()
		for before := atomic.LoadUint64(runs); atomic.LoadUint64(runs) == before; {
			earlier, last = last, time.Now()
		}
		gaps.Add(time.Since(earlier))
	}
	b.ReportMetric(float64(gaps.Percentile(50)), "ns/op")
}

// BenchmarkCountersColdRead reads the rows of 256 CPUs, in ordinary memory, with the caches emptied.
func BenchmarkCountersColdRead(b *testing.B) {
	for _, cgroups := range []int{2, 17, 161} {
		b.Run(fmt.Sprint("cgroups=", cgroups), func(b *testing.B) {
			c := &Counters{rows: make([]countersCpuRow, 256)}
			for i := range cgroups {
				c.counters = append(c.counters, &Counter{owner: c, slots: []int{firstSlot + i}})
				for cpu := range c.rows {
					c.rows[cpu].Slots[firstSlot+i].Cpu = 2
				}
			}
			other := make([]byte, 128<<20)
			var times hist.Histogram
			var usage Usage
			for b.Loop() {
				for i := 0; i < len(other); i += 64 {
					other[i]++
				}
				start := time.Now()
				for _, counter := range c.counters {
					counter.Read(&usage)
				}
				c.ReadHost()
				times.Add(time.Since(start))
			}
			b.ReportMetric(float64(times.Percentile(50)), "ns/op")
		})
	}
}
