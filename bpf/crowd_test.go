package bpf

import (
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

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

// Each client leaves its request in the accept queue and closes, so the crowd needs no descriptors.
func TestFiftyThousandConnections(t *testing.T) {
	group := testenv.Scratch(t)
	sockets := ownSockets(t)
	meter := measureWith(t, sockets, group, Options{Target: time.Millisecond, Ceiling: time.Hour})
	enterOwnNetwork(t)
	const port = 80
	connections := 50_000
	if testenv.Emulated() {
		connections = 500
	}
	check(os.WriteFile("/proc/sys/net/core/somaxconn", []byte("65535"), 0))
	listener := int(socketIn(t, group, unix.AF_INET, unix.SOCK_STREAM).Fd())
	check(unix.Bind(listener, &unix.SockaddrInet4{Port: port}))
	check(unix.Listen(listener, connections))

	for i := range connections {
		client := must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
		address := &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, byte(1 + i%16)}, Port: port}
		for unix.Connect(client, address) == unix.EINTR {
			continue
		}
		must(unix.Write(client, []byte("request")))
		check(unix.Close(client))
	}
	meter.await(0, connections, connections)

	buffer := make([]byte, 16)
	for range connections {
		service, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC)
		check(err)
		must(unix.Read(service, buffer))
		must(unix.Write(service, []byte("reply")))
		check(unix.Close(service))
	}
	meter.await(connections, 0, 0)
	// The kernel frees a socket's state with the socket. This is the one map that holds any more.
	if left := must(sockets.objects.Openings.NextKeyBytes(nil)); left != nil || meter.total.Unrecorded != 0 {
		t.Errorf("a connection is left in the map (%x), or %d are unrecorded", left, meter.total.Unrecorded)
	}
}
