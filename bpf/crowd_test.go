package bpf

import (
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"tailor/internal/cgroupfs"
	"tailor/internal/testenv"
)

// enterOwnNetwork gives this goroutine a loopback interface and ports of its own.
func enterOwnNetwork(t testing.TB) {
	runtime.LockOSThread() // for good: the thread ends with the test
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		testenv.Unavailable(t, "needs a network namespace: %v", err)
	}
	fd := must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0))
	defer unix.Close(fd)
	loopback := must(unix.NewIfreq("lo"))
	loopback.SetUint16(unix.IFF_UP)
	check(unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, loopback))
}

// crowd is a listener in a network of its own. Each client leaves its request in the accept queue and
// closes, so that any number of connections can wait without a descriptor.
type crowd struct{ listener int }

const crowdPort = 80

func newCrowd(t testing.TB, group *cgroupfs.Scratch) crowd {
	enterOwnNetwork(t)
	check(os.WriteFile("/proc/sys/net/core/somaxconn", []byte("65535"), 0))
	// A closed client that the kernel forgot would answer a repeated ACK by resetting its connection.
	check(os.WriteFile("/proc/sys/net/ipv4/tcp_max_tw_buckets", []byte("65535"), 0))
	listener := int(socketIn(t, group, unix.AF_INET, unix.SOCK_STREAM).Fd())
	check(unix.Bind(listener, &unix.SockaddrInet4{Port: crowdPort}))
	check(unix.Listen(listener, 65535))
	return crowd{listener}
}

func (c crowd) arrive(connections int) {
	for i := range connections {
		client := must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
		// An address for each, since there are more clients than ports.
		address := &unix.SockaddrInet4{Addr: [4]byte{127, 1, byte(i >> 8), byte(i)}, Port: crowdPort}
		for unix.Connect(client, address) == unix.EINTR {
			continue
		}
		must(unix.Write(client, []byte("request")))
		check(unix.Close(client))
	}
}

func (c crowd) serve(connections int) {
	buffer := make([]byte, 16)
	for range connections {
		service, _, err := unix.Accept4(c.listener, unix.SOCK_CLOEXEC)
		check(err)
		must(unix.Read(service, buffer))
		must(unix.Write(service, []byte("reply")))
		check(unix.Close(service))
	}
}

func TestFiftyThousandConnections(t *testing.T) {
	group := testenv.Scratch(t)
	sockets := ownSockets(t)
	meter := measureWith(t, sockets, group, Options{Target: time.Millisecond, Ceiling: time.Hour})
	crowd, connections := newCrowd(t, group), 50_000
	if testenv.Emulated() {
		connections = 500
	}
	crowd.arrive(connections)
	meter.await(0, connections, connections)
	crowd.serve(connections)
	meter.await(connections, 0, 0)
	// The kernel frees a socket's state with the socket. This is the one map that holds any more.
	if left := must(sockets.objects.Openings.NextKeyBytes(nil)); left != nil || meter.total.Unrecorded != 0 {
		t.Errorf("a connection is left in the map (%x), or %d are unrecorded", left, meter.total.Unrecorded)
	}
}

// kernelMemory is what the host's kernel has allocated and cannot reclaim, once it has settled.
func kernelMemory() float64 {
	time.Sleep(time.Second)
	memory := must(must(procfs.NewDefaultFS()).Meminfo())
	return float64(*memory.SUnreclaimBytes + *memory.VmallocUsedBytes + *memory.PercpuBytes)
}

// BenchmarkMemory needs a quiet host. In each round 50,000 connections are open at once, and then close.
func BenchmarkMemory(b *testing.B) {
	const connections = 50_000
	group := testenv.Scratch(b)
	crowd := newCrowd(b, group)
	resident := func() float64 { return float64(must(must(procfs.Self()).Stat()).ResidentMemory()) }
	round := func() (open float64) {
		crowd.arrive(connections)
		open = kernelMemory()
		crowd.serve(connections)
		return open
	}
	round()
	bareOpen, bare := round(), kernelMemory()
	meter := measureWith(b, ownSockets(b), group, Options{})
	loaded := kernelMemory()
	open, first, firstResident := round(), kernelMemory(), resident()
	for b.Loop() {
		crowd.arrive(connections)
		crowd.serve(connections)
		meter.update()
	}
	meter.await((b.N+1)*connections, 0, 0)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric((loaded-bare)/1e6, "fixed-MB")
	b.ReportMetric((open-loaded-(bareOpen-bare))/connections, "B/open-connection")
	b.ReportMetric((bareOpen-bare)/connections, "unmeasured-B/open-connection")
	b.ReportMetric((kernelMemory()-first)/1e6, "kernel-growth-MB")
	b.ReportMetric((resident()-firstResident)/1e6, "resident-growth-MB")
}
