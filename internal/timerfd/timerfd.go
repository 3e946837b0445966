// Package timerfd wakes a goroutine on time, and wakes nothing else. One of Go's own timers rounds a short
// sleep up to a millisecond, and rouses two more of the runtime's threads each time that it fires.
package timerfd

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ErrInterrupted ends a sleep that Interrupt has cut short.
var ErrInterrupted = errors.New("the sleep was interrupted")

// Timer is for one goroutine to sleep on. Any may interrupt or close it.
type Timer struct {
	file *os.File
	raw  syscall.RawConn
	when time.Time
	arm  func(fd uintptr) (due bool) // made once, so that a sleep does not allocate
}

// New returns a timer, which the caller must close.
func New() (*Timer, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("make a timer: %w", err)
	}
	t := &Timer{file: os.NewFile(uintptr(fd), "timer")}
	t.arm = func(fd uintptr) bool {
		left := time.Until(t.when)
		if left <= 0 {
			return true
		}
		spec := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(left))}
		_, _, errno := unix.RawSyscall6(unix.SYS_TIMERFD_SETTIME, fd, 0, uintptr(unsafe.Pointer(&spec)), 0, 0, 0)
		return errno != 0
	}
	t.raw, err = t.file.SyscallConn()
	return t, err
}

// SleepUntil fails if it is interrupted, or once the timer is closed.
func (t *Timer) SleepUntil(when time.Time) error {
	t.when = when
	err := t.raw.Read(t.arm)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		_ = t.file.SetReadDeadline(time.Time{}) // if it has been closed, the next sleep says so
		return ErrInterrupted
	}
	return err
}

// Interrupt ends the present sleep, or else the next.
func (t *Timer) Interrupt() {
	_ = t.file.SetReadDeadline(time.Unix(1, 0)) // a closed timer has no sleep to end
}

// Close ends the present sleep and all later ones.
func (t *Timer) Close() error { return t.file.Close() }
