package dpdk

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"tailor/internal/testenv"
)

// reader adds up what a Poller reports.
type reader struct {
	*Poller
	counts
	err error
}

func (r *reader) await(t *testing.T, what string, reached func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		packets, drops, err := r.Read()
		if drops > packets {
			t.Fatalf("%d of %d packets were lost", drops, packets)
		}
		r.packets, r.drops, r.err = r.packets+packets, r.drops+drops, err
		if reached() {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("waiting for %s: have %+v, %v", what, r.counts, r.err)
		}
	}
}

// serveTelemetry plays an application with two ports that have the same counts.
func serveTelemetry(listener net.Listener, stats *atomic.Value) {
	conn, err := listener.Accept()
	if err != nil {
		return
	}
	defer conn.Close()
	fmt.Fprint(conn, `{"version":"DPDK"}`)
	for command := make([]byte, 64); ; {
		size, err := conn.Read(command)
		switch {
		case err != nil:
			return
		case string(command[:size]) == "/ethdev/list":
			fmt.Fprint(conn, `{"/ethdev/list":[0,3]}`)
		default:
			fmt.Fprintf(conn, `{"/ethdev/stats":%s}`, stats.Load())
		}
	}
}

func TestPollerFollowsAnApplication(t *testing.T) {
	path := filepath.Join(t.TempDir(), "t")
	r := reader{Poller: Poll(path)}
	defer r.Close()
	if _, _, err := r.Read(); err == nil {
		t.Error("no error, with no application")
	}

	listener, err := net.Listen("unixpacket", path)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	var stats atomic.Value
	stats.Store(`{"ipackets":5000,"imissed":70}`)
	go func() {
		for range 100 {
			serveTelemetry(listener, &stats)
		}
	}()
	r.await(t, "a connection", func() bool { return r.err == nil })

	stats.Store(`{"ipackets":5090,"imissed":80}`)
	r.await(t, "only the new packets", func() bool { return r.counts == counts{200, 20} })
	stats.Store(`{"ipackets":4,"imissed":1}`)
	r.await(t, "the packets since the counts were cleared", func() bool { return r.counts == counts{210, 22} })
	stats.Store(`garbage`)
	r.await(t, "an error", func() bool { return r.err != nil })
}

// enterEmptyNetwork gives the test's thread, and what it starts, a loopback interface of their own.
func enterEmptyNetwork(t *testing.T) net.Conn {
	t.Helper()
	runtime.LockOSThread() // the thread ends with the test
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		t.Fatal(err)
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	request, _ := unix.NewIfreq("lo")
	request.SetUint16(unix.IFF_UP)
	if err := unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request); err != nil {
		t.Fatal(err)
	}
	// The socket sends to itself, so that no ICMP error adds to the packets.
	self := &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 7000}
	conn, err := net.DialUDP("udp", self, self)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return conn
}

func TestTestpmdArrivalsAndDrops(t *testing.T) {
	testpmd := testenv.Program(t, "dpdk-testpmd")
	group := testenv.Scratch(t)
	conn := enterEmptyNetwork(t)
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		t.Fatal(err)
	}
	cpu := 0
	for !allowed.IsSet(cpu) {
		cpu++
	}
	dir := t.TempDir()
	command := group.Command(t.Context(), testpmd, "--no-huge", "-m", "128", "--no-pci", "--lcores", fmt.Sprintf("(0,1)@%d", cpu),
		"--vdev", "net_pcap0,iface=lo", "--", "--interactive", "--total-num-mbufs", "2048", "--forward-mode", "rxonly", "--no-flush-rx")
	command.Env = append(os.Environ(), "RUNTIME_DIRECTORY="+dir)
	var output bytes.Buffer
	command.Stdout, command.Stderr = &output, &output
	console, err := command.StdinPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = command.Wait() // it was killed
		if t.Failed() {
			t.Log(output.String())
		}
	})
	send := func(packets int) {
		for range packets {
			if _, err := conn.Write(make([]byte, 1400)); err != nil {
				t.Fatal(err)
			}
		}
	}

	r := reader{Poller: Poll(filepath.Join(dir, "dpdk/rte/dpdk_telemetry.v2"))}
	defer r.Close()
	r.await(t, "testpmd", func() bool { return r.err == nil })
	// Until it is told to start, nothing empties its ring.
	r.await(t, "drops", func() bool { send(500); return r.drops > 0 })
	if r.packets != r.drops {
		t.Errorf("nothing was received yet, but the counts are %+v", r.counts)
	}
	if _, err := io.WriteString(console, "start\n"); err != nil {
		t.Fatal(err)
	}
	r.await(t, "arrivals", func() bool { send(10); return r.packets >= r.drops+100 })
}
