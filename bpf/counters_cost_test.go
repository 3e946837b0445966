package bpf

import (
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"tailor/internal/hist"
	"tailor/internal/testenv"
)

// BenchmarkCountersTimer gives the median time that one timer interrupt takes from a busy thread.
func BenchmarkCountersTimer(b *testing.B) {
	runs := &openCounters(b, []perfEvent{clockAsCycles}, true).rows[1].TimerRuns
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

// BenchmarkCountersSweep reads a cgroup of sleeping threads, with the caches emptied.
func BenchmarkCountersSweep(b *testing.B) {
	for _, threads := range []int{0, 100, 1000} {
		b.Run(fmt.Sprint("threads=", threads), func(b *testing.B) {
			group := testenv.Scratch(b)
			counter := track(b, openCounters(b, nil, true), group)
			startThreads(b, group, threads, 0)
			other := make([]byte, 128<<20)
			var times hist.Histogram
			for b.Loop() {
				for i := 0; i < len(other); i += 64 {
					other[i]++
				}
				start := time.Now()
				readUsage(counter)
				times.Add(time.Since(start))
			}
			b.ReportMetric(float64(times.Percentile(50)), "ns/op")
		})
	}
}

// BenchmarkCountersTrack starts and stops counting for a cgroup, on a host with 1,000 threads more.
func BenchmarkCountersTrack(b *testing.B) {
	counters, group := openCounters(b, nil, true), testenv.Scratch(b)
	startThreads(b, testenv.Scratch(b), 1000, 0)
	for b.Loop() {
		if err := track(b, counters, group).Close(); err != nil {
			b.Fatal(err)
		}
	}
}
