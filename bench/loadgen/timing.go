package loadgen

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"tailor/agent/topology"
)

// RunDedicated is Run for a process that does nothing else. It leaves the process with one running
// thread at a time and, given root, in the real-time class. The generator then sends on time however busy
// the CPUs are, and since it sleeps between requests it takes only what they cost. It runs on the
// given CPUs, or anywhere if there are none.
func RunDedicated(ctx context.Context, config Config, cpus topology.CPUSet) (Total, error) {
	runtime.GOMAXPROCS(1)
	if !cpus.Empty() {
		var mask unix.CPUSet
		for cpu := range cpus.All() {
			mask.Set(cpu)
		}
		if err := eachThread(func(id int) error { return unix.SchedSetaffinity(id, &mask) }); err != nil {
			return Total{}, fmt.Errorf("move the generator to CPUs %v: %w", cpus, err)
		}
	}
	refused := eachThread(func(id int) error {
		return unix.SchedSetAttr(id, &unix.SchedAttr{Policy: unix.SCHED_RR, Priority: 1}, 0)
	})
	total := Total{Total: true, RealTime: refused == nil}
	start, before := time.Now(), cpuTime()
	var err error
	total.Result, err = Run(ctx, config)
	total.CPUCores = (cpuTime() - before).Seconds() / time.Since(start).Seconds()
	return total, err
}

func cpuTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // cannot fail for this clock
	return time.Duration(used.Nano())
}

// eachThread changes the whole process, since the runtime moves goroutines between threads. Later
// threads inherit the change.
func eachThread(change func(id int) error) error {
	threads, err := os.ReadDir("/proc/self/task")
	for _, thread := range threads {
		id, _ := strconv.Atoi(thread.Name())
		err = cmp.Or(err, change(id))
	}
	return err
}

// timer wakes a goroutine through a timerfd. Go's own timers round a short sleep up to a millisecond.
type timer struct {
	*os.File
	raw syscall.RawConn
}

func newTimer() (*timer, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("make a timer: %w", err)
	}
	file := os.NewFile(uintptr(fd), "timer")
	raw, err := file.SyscallConn()
	return &timer{file, raw}, err
}

// sleepUntil fails once the timer is closed.
func (t *timer) sleepUntil(when time.Time) error {
	return t.raw.Read(func(fd uintptr) bool {
		left := time.Until(when)
		if left <= 0 {
			return true
		}
		spec := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(left))}
		_, _, errno := unix.RawSyscall6(unix.SYS_TIMERFD_SETTIME, fd, 0, uintptr(unsafe.Pointer(&spec)), 0, 0, 0)
		return errno != 0
	})
}

// socket reads and writes without telling the Go scheduler. The calls never block, and each announced
// one would wake the runtime's monitor thread, which then polls every 20 µs on the service's CPUs.
type socket struct {
	net.Conn
	raw syscall.RawConn
}

func (s socket) Read(p []byte) (int, error) {
	n, err := transfer(s.raw.Read, unix.SYS_READ, p)
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

func (s socket) Write(p []byte) (sent int, err error) {
	for n := 0; sent < len(p) && err == nil; sent += n {
		n, err = transfer(s.raw.Write, unix.SYS_WRITE, p[sent:])
	}
	return sent, err
}

func transfer(whenReady func(func(uintptr) bool) error, call uintptr, p []byte) (int, error) {
	var n uintptr
	var errno unix.Errno
	err := whenReady(func(fd uintptr) bool {
		n, _, errno = unix.RawSyscall(call, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)))
		return errno != unix.EAGAIN
	})
	switch {
	case err != nil:
		return 0, err
	case errno != 0:
		return 0, errno
	}
	return int(n), nil
}
