package timerfd

import (
	"errors"
	"testing"
	"time"
)

func open(t *testing.T) *Timer {
	t.Helper()
	timer, err := New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { timer.Close() })
	return timer
}

func TestAnInterruptionEndsOneSleep(t *testing.T) {
	timer := open(t)
	for _, interrupt := range []func(){timer.Interrupt, func() { time.AfterFunc(time.Millisecond, timer.Interrupt) }} {
		interrupt()
		if err := timer.SleepUntil(time.Now().Add(time.Hour)); !errors.Is(err, ErrInterrupted) {
			t.Fatalf("an interrupted sleep gave %v", err)
		}
		due := time.Now().Add(5 * time.Millisecond)
		if err := timer.SleepUntil(due); err != nil || time.Now().Before(due) {
			t.Fatalf("the next sleep gave %v, %v early", err, time.Until(due))
		}
	}
}

func TestSleepingDoesNotAllocate(t *testing.T) {
	timer := open(t)
	if n := testing.AllocsPerRun(20, func() { _ = timer.SleepUntil(time.Now().Add(100 * time.Microsecond)) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
