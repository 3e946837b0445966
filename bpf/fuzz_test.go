package bpf

import (
	"bytes"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/net/http2"
	"golang.org/x/sys/unix"

	"tailor/internal/testenv"
)

// FuzzHeaders gives the programs arbitrary IP packets, which they must pass unchanged.
func FuzzHeaders(f *testing.F) {
	objects := &ownSockets(f).objects
	tcp := strings.Repeat("\x00", 12) + "\x50\x18" + strings.Repeat("\x00", 6) + "request"
	ipv6 := func(next string) string { return "\x60\x00\x00\x00\x00\x00" + next + strings.Repeat("\x00", 33) }
	f.Add([]byte("\x45" + strings.Repeat("\x00", 8) + "\x06" + strings.Repeat("\x00", 10) + tcp))
	f.Add([]byte("\x4f" + strings.Repeat("\x00", 8) + "\x06" + strings.Repeat("\xff", 30)))
	f.Add([]byte(ipv6("\x06") + tcp))
	f.Add([]byte(ipv6("\x3c") + "\x06" + strings.Repeat("\x00", 7) + tcp))
	f.Add([]byte(ipv6("\x00") + "\x00\xff"))
	f.Fuzz(func(t *testing.T, packet []byte) {
		const ethernetHeader = 14
		in := append(make([]byte, ethernetHeader), packet[:min(len(packet), 3000)]...)
		for _, program := range []*ebpf.Program{objects.TailorIngress, objects.TailorEgress} {
			run := ebpf.RunOptions{Data: append(in, 0), DataOut: make([]byte, len(in)+1)}
			if verdict := must(program.Run(&run)); verdict != 1 || !bytes.Equal(run.DataOut[ethernetHeader:], run.Data[ethernetHeader:]) {
				t.Errorf("verdict %d, and %x became %x", verdict, run.Data, run.DataOut)
			}
		}
	})
}

// FuzzConversation plays arbitrary bytes over a real connection. They must arrive intact, yield no
// latency longer than the conversation, and leave nothing in flight once it is closed.
func FuzzConversation(f *testing.F) {
	group := testenv.Scratch(f)
	meter := measureWith(f, ownSockets(f), group, Options{})
	listener := listenIn(f, group, unix.AF_INET, 16)
	const turn = "\xfe" // in a script, what separates the packets
	for _, packets := range [][]string{
		{"GET / HTTP/1.1\r\n\r\n", "HTTP/1.1 200 OK\r\n\r\n", "", "body"},
		{"one", "", "two", "", "three", "", "four", "reply", "five"},
		{clientHello, serverFlight, clientFinished + secretRequest, tickets, record(23, 19), record(23, 19)},
		{http2.ClientPreface + settingsFrames + grpcCall(1), grpcAnswer(1), grpcCall(3) + grpcCall(99999)[:33], headers(3)},
		{grpcCall(7) + grpcCall(0x7fffffff), "\x00\x00\x00\xff\x00\x00\x00\x00\x00", clientHello},
	} {
		f.Add(strings.Join(packets, turn), uint64(0))
		f.Add(strings.Join(packets, turn), uint64(0xd5555555_55555554))
	}
	f.Fuzz(func(t *testing.T, script string, leftUnread uint64) {
		start := time.Now()
		client, service := server{listener.Listener, t}.connect()
		if leftUnread>>63 == 1 {
			warmUp(client, service)
		}
		ends, unread := [2]end{client, service}, [2]string{}
		for i, packet := range strings.Split(script[:min(len(script), 8000)], turn) {
			ends[i%2].say(packet)
			if unread[i%2] += packet; leftUnread>>(i%64)&1 == 0 {
				ends[1-i%2].hear(unread[i%2])
				unread[i%2] = ""
			}
		}
		service.hear(unread[0])
		client.hear(unread[1])
		check(service.Conn.(*net.TCPConn).SetLinger(0))
		check(service.Close())
		meter.total = Traffic{}
		if total := meter.update(); total.InFlight != 0 || total.Latency.Percentile(100) > 2*time.Since(start) {
			t.Errorf("%d in flight, and a latency of %v after %v", total.InFlight, total.Latency.Percentile(100), time.Since(start))
		}
	})
}
