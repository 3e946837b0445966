package bpf

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"tailor/internal/testenv"
)

func frame(kind http2.FrameType, flags http2.Flags, stream uint32, length int) string {
	var wire bytes.Buffer
	check(http2.NewFramer(&wire, nil).WriteRawFrame(kind, flags, stream, bytes.Repeat([]byte{0xa5}, length)))
	return wire.String()
}

func headers(stream uint32) string {
	return frame(http2.FrameHeaders, http2.FlagHeadersEndHeaders, stream, 20)
}

func lastHeaders(stream uint32) string {
	return frame(http2.FrameHeaders, http2.FlagHeadersEndHeaders|http2.FlagHeadersEndStream, stream, 20)
}

func message(stream uint32) string { return frame(http2.FrameData, 0, stream, 30) }

// grpcCall and grpcAnswer are the frames of a unary call.
func grpcCall(stream uint32) string {
	return headers(stream) + frame(http2.FrameData, http2.FlagDataEndStream, stream, 30)
}

func grpcAnswer(stream uint32) string { return headers(stream) + message(stream) + lastHeaders(stream) }

var (
	settingsFrames = frame(http2.FrameSettings, 0, 0, 12) + frame(http2.FrameSettings, http2.FlagSettingsAck, 0, 0)
	pingFrames     = frame(http2.FrameWindowUpdate, 0, 0, 4) + frame(http2.FramePing, 0, 0, 8)
)

func connectHTTP2(server server) (client, service end) {
	client, service = server.connect()
	client.tell(service, http2.ClientPreface+settingsFrames)
	service.tell(client, settingsFrames)
	return client, service
}

func TestStreamsAreTimedApart(t *testing.T) {
	server, meter := measuredServer(t, Options{Target: time.Millisecond})
	client, service := connectHTTP2(server)
	slowStart := time.Now()
	client.tell(service, grpcCall(1))
	time.Sleep(work)
	client.tell(service, pingFrames)
	service.tell(client, pingFrames)

	fastStart := time.Now()
	client.tell(service, lastHeaders(3))
	service.tell(client, grpcAnswer(3))
	fast := time.Since(fastStart)
	meter.await(1, 1, 1)
	meter.expect(50, 0, fast)

	meter.total = Traffic{}
	service.tell(client, headers(1))
	time.Sleep(work)
	service.tell(client, message(1)+lastHeaders(1))
	meter.expectOne(2*work, time.Since(slowStart))
}

func TestFirstPacketsOfHTTP2(t *testing.T) {
	server, meter := measuredServer(t, Options{})
	for deferred := range 2 {
		server.setOption(unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT, deferred*60)
		client := server.dial()
		start := time.Now()
		client.say(http2.ClientPreface + settingsFrames + grpcCall(1))
		meter.awaitArrival()
		time.Sleep(work)
		service := server.accept()
		service.hear(http2.ClientPreface + settingsFrames + grpcCall(1))
		service.tell(client, settingsFrames+grpcAnswer(1))
		meter.expectOne(work, time.Since(start))
	}
}

func TestHTTP2ConnectionOlderThanTheProbe(t *testing.T) {
	t.Parallel()
	group := testenv.Scratch(t)
	client, service := connectHTTP2(listenIn(t, group, unix.AF_INET, 16))
	call, answer := grpcCall(1), grpcAnswer(1)
	client.tell(service, call[:40])
	meter := measure(t, group, Options{})
	client.tell(service, call[40:])
	start := time.Now()
	client.tell(service, pingFrames+grpcCall(3))
	service.tell(client, answer)
	time.Sleep(work)
	service.tell(client, grpcAnswer(3))
	meter.expectOne(work, time.Since(start))
}

func TestLongLivedStreamsAreNotRequests(t *testing.T) {
	server, meter := measuredServer(t, Options{})
	client, service := connectHTTP2(server)
	const subscription, chat = 1, 3
	client.tell(service, grpcCall(subscription)+headers(chat)+message(chat))
	service.tell(client, headers(subscription)+headers(chat))
	for range 4 {
		meter.await(0, 0, 0)
		time.Sleep(300 * time.Millisecond)
		client.tell(service, message(chat))
		service.tell(client, message(subscription)+message(chat))
	}
	service.tell(client, lastHeaders(subscription)+lastHeaders(chat))
	meter.await(0, 0, 0)
}

func windowUpdate(stream uint32, increment int) string {
	return frame(http2.FrameWindowUpdate, 0, stream, 4)[:9] + lengthOf(increment)
}

func TestShutHTTP2WindowIsNotChargedToTheService(t *testing.T) {
	server, meter := measuredServer(t, Options{})
	const firstWindow = 65535
	for name, c := range map[string]struct {
		sent    int
		update  string
		charged bool
	}{
		"the stream's window":     {1000, windowUpdate(1, 1000), false},
		"the connection's window": {firstWindow, windowUpdate(0, 1000), false},
		"a window with room":      {firstWindow - 1, windowUpdate(0, 1000), true},
		"another stream's window": {1000, windowUpdate(3, 1000), true},
	} {
		t.Log(name)
		client, service := connectHTTP2(server)
		start := time.Now()
		client.tell(service, grpcCall(1))
		time.Sleep(work)
		first := headers(1) + frame(http2.FrameData, 0, 1, c.sent-1) + frame(http2.FrameData, 0, 1, 1)
		go service.say(first)
		client.hear(first)
		paused := time.Now()
		time.Sleep(3 * work)
		pause := time.Since(paused)
		client.tell(service, c.update)
		time.Sleep(work)
		service.tell(client, message(1)+lastHeaders(1))
		if c.charged {
			meter.expectOne(2*work+pause, time.Since(start))
		} else {
			meter.expectOne(2*work, time.Since(start)-pause)
		}
	}
}

func TestCancelledStreamsLeaveNothingInFlight(t *testing.T) {
	server, meter := measuredServer(t, Options{Target: time.Millisecond})
	client, service := connectHTTP2(server)
	client.tell(service, grpcCall(1)+grpcCall(3)+grpcCall(5)+grpcCall(7))
	meter.await(0, 4, 4)
	client.tell(service, frame(http2.FrameRSTStream, 0, 1, 4))
	service.tell(client, frame(http2.FrameRSTStream, 0, 5, 4))
	meter.await(0, 2, 2)
	check(client.Close())
	meter.await(0, 0, 0)
}

func TestStreamsBeyondCapacityAreCounted(t *testing.T) {
	t.Parallel()
	group := testenv.Scratch(t)
	sockets := ownSockets(t)
	meter := measureWith(t, sockets, group, Options{})
	client, service := connectHTTP2(listenIn(t, group, unix.AF_INET, 16))
	const perPacket = 512
	calls := (sockets.objects.Streams.MaxEntries()/perPacket + 2) * perPacket
	for _, direction := range [][2]end{{client, service}, {service, client}} {
		var wire []byte
		for call := range calls {
			if wire = append(wire, lastHeaders(2*call+1)...); call%perPacket == perPacket-1 {
				direction[0].tell(direction[1], string(wire))
				wire = wire[:0]
			}
		}
	}
	total := meter.update()
	if total.Unrecorded == 0 || total.Latency.Count()+total.Unrecorded != uint64(calls) {
		t.Errorf("of %d calls, %d were timed and %d unrecorded", calls, total.Latency.Count(), total.Unrecorded)
	}
}

func TestFramesMayBeSplitAnywhere(t *testing.T) {
	server, meter := measuredServer(t, Options{})
	rapid.Check(t, func(t *rapid.T) {
		client, service := connectHTTP2(server)
		defer client.Close()
		defer service.Close()
		ids := []uint32{1, 3, 5, 7, 9, 11}[:rapid.IntRange(1, 6).Draw(t, "streams")]
		send := func(from, to end, order []uint32) {
			var wire string
			for _, id := range order {
				wire += headers(id) + pingFrames + frame(http2.FrameData, http2.FlagDataEndStream, id, rapid.IntRange(0, 3000).Draw(t, "size"))
			}
			for wire != "" {
				cut := min(len(wire), rapid.OneOf(rapid.IntRange(1, 12), rapid.IntRange(1, 5000)).Draw(t, "cut"))
				from.tell(to, wire[:cut])
				wire = wire[cut:]
			}
		}
		meter.total = Traffic{}
		send(client, service, ids)
		if got := meter.update().InFlight; got != len(ids) {
			t.Fatalf("%d of %d streams are in flight", got, len(ids))
		}
		send(service, client, rapid.Permutation(slices.Clone(ids)).Draw(t, "order"))
		if total := meter.update(); int(total.Latency.Count()) != len(ids) || total.InFlight != 0 || total.Unrecorded != 0 {
			t.Fatalf("of %d streams, %d were timed and %d are in flight", len(ids), total.Latency.Count(), total.InFlight)
		}
	})
}
