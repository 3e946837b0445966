package bpf

import (
	"crypto/tls"
	"encoding/binary"
	"strings"
	"testing"
	"time"

	"tailor/internal/hist"
)

const redisGet = "*2\r\n$3\r\nGET\r\n$1\r\nk\r\n"

func lengthOf(n int) string { return string(binary.BigEndian.AppendUint32(nil, uint32(n))) }

func TestRequestsThatShareAPacketAreApproximate(t *testing.T) {
	server, meter := measuredServer(t, Options{})
	postgres := func(kind, body string) string { return kind + lengthOf(4+len(body)) + body }
	execute := postgres("B", "\x00name\x00\x00\x00\x00\x00\x00\x00") + postgres("E", "\x00\x00\x00\x00\x00")
	approximate := map[string]bool{
		redisGet + "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$1\r\nv\r\n":             true,
		"*2\r\n$4\r\nKEYS\r\n$9\r\n*sessions\r\n":                          false,
		"*5\r\n$4\r\nXADD\r\n$1\r\ns\r\n$1\r\n*\r\n$1\r\nk\r\n$1\r\nv\r\n": false,
		strings.Repeat("PING\r\n", 16):                                     true,
		"\x00\x00\x00\x00\n\x00\x00\x00\x00\x00\x00\x00\x00":               false,
		strings.Repeat("\x00", 400):                                        false,
		execute + execute + postgres("S", ""):                              false, // answered as one
	}
	for _, request := range []string{
		redisGet,
		"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$3000\r\n" + strings.Repeat("v", 3000) + "\r\n",
		"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
		"GET / HTTP/1.1\r\nCookie: " + strings.Repeat("c", 1000) + "\r\n\r\n",
		"get key\r\n",
		"\x80\x00\x00\x03\x00\x00\x00\x00" + lengthOf(3) + strings.Repeat("\x00", 12) + "key",
		postgres("Q", "SELECT 1\x00"),
		execute + postgres("S", ""),
		lengthOf(10) + "ten bytes.",
	} {
		approximate[request], approximate[request+request] = false, true
	}
	for packet, want := range approximate {
		client, service := server.connect()
		client.tell(service, redisGet+redisGet) // a login
		service.tell(client, "reply")
		for round := range 2 { // the second is past a connection's first packets
			for range 20 {
				client.tell(service, packet)
				service.tell(client, "reply")
			}
			if got := meter.update().Approximate; got != want {
				t.Errorf("%.80q, round %d: approximate is %v", packet, round, got)
			}
			meter.total = Traffic{}
		}
	}
}

func TestBatchesAreFoundWhereverTheSecondRequestBegins(t *testing.T) {
	server, meter := measuredServer(t, Options{})
	for size := range 130 {
		client, service := server.connect()
		for range 4 {
			client.tell(service, "get "+strings.Repeat("k", size)+"\r\nget k\r\n")
			service.tell(client, "reply")
		}
		if !meter.update().Approximate {
			t.Errorf("a batch with a key of %d bytes is not approximate", size)
		}
		meter.total = Traffic{}
	}
}

func TestClientThatTakesToBatchingLaterIsFound(t *testing.T) {
	server, meter := measuredServer(t, Options{})
	client, service := server.connect()
	for batch := range 2 {
		for range 300 {
			client.tell(service, strings.Repeat(redisGet, 1+batch))
			service.tell(client, "reply")
		}
		var traffic Traffic
		meter.Read(&traffic)
		meter.adapt(0)
		if traffic.Approximate != (batch == 1) {
			t.Errorf("with %d requests in a packet, approximate is %v", 1+batch, traffic.Approximate)
		}
	}
}

// Nothing shows a batch within TLS. It counts as one request, which lasts as long as its slowest.
func TestBatchWithinTLSIsTimedToItsLastReply(t *testing.T) {
	server, meter := measuredServer(t, Options{})
	const size = 8
	pollUntil(t, func() string {
		client, service := server.connect()
		client, service = secure(client, service, &tls.Config{})
		exchange(client, service, 0)
		meter.update()
		meter.total = Traffic{}
		var seen hist.Histogram
		start := time.Now()
		client.tell(service, strings.Repeat(redisGet, size))
		for range size {
			time.Sleep(2 * time.Millisecond)
			service.tell(client, "reply")
			seen.Add(time.Since(start))
		}
		return disagreement("p99", meter.update().Latency.Percentile(99), seen.Percentile(99), 0.25)
	})
}
