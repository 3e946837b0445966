package bpf

import (
	"net"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"tailor/internal/hist"
)

// overload sends twice as fast as it serves, on one connection, and returns what the client saw.
// Each request is read just before its reply, or as soon as it arrives if the server is eager.
func overload(client, service end, meter *meter, requests int, eager bool) (seen hist.Histogram) {
	var sent []time.Time
	for answered := range requests {
		for range min(2, requests-len(sent)) {
			sent = append(sent, time.Now())
			client.say("request")
			if eager {
				service.hear("request")
			}
		}
		if !eager {
			service.hear("request")
		}
		time.Sleep(time.Millisecond)
		service.tell(client, "reply")
		seen.Add(time.Since(sent[answered]))
		if answered%50 == 0 {
			meter.update()
		}
	}
	return seen
}

// agree repeats a run until the probe's tail is within 25% of the client's. Arrivals in a backlog
// are taken to be evenly spaced, which a stall of the whole machine makes untrue.
func agree(t *testing.T, meter *meter, run func() hist.Histogram) {
	t.Helper()
	pollUntil(t, func() string {
		meter.total = Traffic{}
		seen := run()
		total := meter.update()
		if total.InFlight != 0 {
			t.Fatalf("%d requests are left in flight", total.InFlight)
		}
		return disagreement("p50", total.Latency.Percentile(50), seen.Percentile(50), 0.25) +
			disagreement("p99", total.Latency.Percentile(99), seen.Percentile(99), 0.25)
	})
}

func TestPipelinedBacklogInTheSocket(t *testing.T) {
	server, meter := measuredServer(t, Options{})
	client, service := server.connect()
	agree(t, meter, func() hist.Histogram { return overload(client, service, meter, 400, false) })
	if got := meter.total.Latency.Count(); got < 300 || got > 500 {
		t.Errorf("counted %d requests, want about 400", got)
	}
}

func TestPipelinedBacklogAnsweredAtOnce(t *testing.T) {
	server, meter := measuredServer(t, Options{Target: time.Millisecond})
	client, service := server.connect()
	const requests = 200
	agree(t, meter, func() (seen hist.Histogram) {
		var sent []time.Time
		for range requests {
			sent = append(sent, time.Now())
			client.say("request")
			time.Sleep(time.Millisecond)
		}
		// The client's kernel may have put several in one packet.
		if got := meter.update().Overdue; got < 5 || got > requests {
			t.Fatalf("%d of %d requests are overdue", got, requests)
		}
		service.hear(strings.Repeat("request", requests))
		service.tell(client, strings.Repeat("reply", requests))
		for _, at := range sent {
			seen.Add(time.Since(at))
		}
		return seen
	})
}

func TestBacklogInsideAnEagerServerIsApproximate(t *testing.T) {
	server, meter := measuredServer(t, Options{})
	client, service := server.connect()
	overload(client, service, meter, 100, true)
	if !meter.update().Approximate {
		t.Error("requests that queue inside the server are not reported as approximate")
	}
}

func TestBacklogBehindAShutWindowIsOverload(t *testing.T) {
	server, meter := measuredServer(t, Options{})
	server.setOption(unix.SOL_SOCKET, unix.SO_RCVBUF, 8<<10)
	client, service := server.connect()
	check(client.Conn.(*net.TCPConn).SetWriteBuffer(1 << 20))
	request := strings.Repeat("r", 200)
	serve := func() {
		service.hear(request)
		service.tell(client, "reply")
	}
	client.say(request)
	client.say(request)
	serve()
	serve()
	if meter.update().Overloaded {
		t.Fatal("two pipelined requests are reported as overload")
	}
	const requests = 500
	for range requests {
		client.say(request)
	}
	for range requests {
		serve()
	}
	if total := meter.update(); !total.Overloaded || total.InFlight != 0 {
		t.Errorf("overloaded is %v with %d in flight, want true and 0", total.Overloaded, total.InFlight)
	}
}

func TestMessageThatNeedsNoReplyIsNotChargedToTheNext(t *testing.T) {
	server, meter := measuredServer(t, Options{})
	client, service := server.connect()
	overload(client, service, meter, 4, false)
	meter.update()
	meter.total = Traffic{}
	client.tell(service, "no reply")
	time.Sleep(work)
	meter.expectOne(0, exchange(client, service, 0))
}
