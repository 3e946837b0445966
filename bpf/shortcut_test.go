package bpf

import (
	"io"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"tailor/internal/testenv"
)

// warmUp takes a connection past its first packets, which never take the shortcut.
func warmUp(client, service end) {
	for range 16 {
		exchange(client, service, 0)
	}
}

func TestShortcutChangesNoResult(t *testing.T) {
	t.Parallel()
	group := testenv.Scratch(t)
	general := must(loadSocketsWith(false))
	t.Cleanup(func() { check(general.Close()) })
	options := Options{Target: time.Hour, Ceiling: 2 * time.Hour}
	with, without := measure(t, group, options), measureWith(t, general, group, options)
	server := listenIn(t, group, unix.AF_INET, 16)
	// A whole read could turn sampling on.
	state := func(m *meter) [2]int {
		var answered int32
		for i := range m.shards {
			for _, n := range &m.shards[i].Buckets {
				answered += int32(n)
			}
		}
		m.readInFlight(time.Since(m.sockets.boot))
		return [2]int{int(answered), m.inFlight}
	}
	rapid.Check(t, func(t *rapid.T) {
		client, service := server.connect()
		defer client.Close()
		defer service.Close()
		warmUp(client, service)
		// More than two would be merged into runs by their times, which differ between the probes.
		const mostUnanswered = 2
		var sent, unread int
		t.Repeat(map[string]func(*rapid.T){
			"exchange": func(*rapid.T) {
				service.hear(strings.Repeat("request", unread))
				sent, unread = 0, 0
				exchange(client, service, 0)
			},
			"send": func(t *rapid.T) {
				if sent == mostUnanswered {
					t.Skip()
				}
				before := tcpInfo(service).Bytes_received
				client.say("request")
				for tcpInfo(service).Bytes_received == before {
					time.Sleep(time.Millisecond)
				}
				sent, unread = sent+1, unread+1
			},
			"read": func(*rapid.T) {
				service.hear(strings.Repeat("request", min(unread, 1)))
				unread -= min(unread, 1)
			},
			"reply": func(*rapid.T) { service.tell(client, "reply") },
			"": func(t *rapid.T) {
				if a, b := state(with), state(without); a != b {
					t.Fatalf("answered and in flight are %v with the shortcut, and %v without", a, b)
				}
			},
		})
	})
}

func TestBothDirectionsAtOnceLeaveNothingInFlight(t *testing.T) {
	server, meter := measuredServer(t, Options{})
	const size = 100
	for range 40 {
		client, service := server.connect()
		warmUp(client, service)
		var running sync.WaitGroup
		running.Go(func() {
			for range size {
				client.say("r")
			}
		})
		running.Go(func() { must(io.CopyN(service, service, size)) })
		client.hear(strings.Repeat("r", size))
		running.Wait()
		exchange(client, service, 0)
	}
	if got := meter.update().InFlight; got != 0 {
		t.Errorf("%d requests are in flight", got)
	}
}

func TestSamplingCountsEveryRequest(t *testing.T) {
	t.Parallel()
	group := testenv.Scratch(t)
	// Another test's attachment to the shared programs would cut a rest short.
	meter := measureWith(t, ownSockets(t), group, Options{Target: time.Hour, Ceiling: 2 * time.Hour})
	server := listenIn(t, group, unix.AF_INET, 16)
	if !hasAtomicExchange() {
		testenv.Unavailable(t, "sampling needs atomic exchange in BPF")
	}
	client, service := server.connect()
	const requests, pace = 400, 200 * time.Microsecond
	var slowest time.Duration
	run := func(rate float64) (traffic Traffic) {
		meter.adapt(rate)
		for range requests {
			slowest = max(slowest, exchange(client, service, pace))
		}
		meter.Read(&traffic)
		if low, high := traffic.Latency.Percentile(0), traffic.Latency.Percentile(100); traffic.Latency.Count() != requests ||
			traffic.InFlight != 0 || low < pace*9/10 || high > slowest*11/10 {
			t.Errorf("at %v a second: %d requests of %v to %v, and %d in flight", rate, traffic.Latency.Count(), low, high, traffic.InFlight)
		}
		return traffic
	}
	if run(samplingRate).Sampled {
		t.Error("a service within the rate is sampled")
	}
	if !run(2 * lightShare / pace.Seconds()).Sampled {
		t.Error("a light connection of a busy service is not sampled")
	}
	if run(0).Sampled {
		t.Error("sampling outlasts the load")
	}

	// The request that is timed stands for those that were not.
	seen := map[int]int{}
	for range requests {
		meter.adapt(2 * lightShare / pace.Seconds())
		client.tell(service, "request")
		time.Sleep(pace)
		meter.readInFlight(time.Since(meter.sockets.boot))
		seen[meter.inFlight]++
		service.tell(client, "reply")
	}
	if seen[samplingPeriod] < requests/samplingPeriod/2 || seen[0] < requests/2 {
		t.Errorf("how often so many were in flight: %v", seen)
	}
}
