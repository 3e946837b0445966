package agent

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// RaisePriority lets the process run promptly on a saturated host, which is when it is needed.
//
// Every thread gets the greatest weight and the shortest slice, which from Linux 6.12 preempts others on
// waking. A goroutine can wait on any thread of the runtime, so raising one would not do, and a
// real-time class would let the runtime's spinning starve a service.
func RaisePriority() error {
	attributes := unix.SchedAttr{Policy: unix.SCHED_NORMAL, Nice: -20, Runtime: uint64(100 * time.Microsecond)}
	// New threads inherit from the one that makes them, so a second pass catches those made in the first.
	for range 2 {
		threads, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return err
		}
		for _, thread := range threads {
			id, _ := strconv.Atoi(thread.Name())
			if err := unix.SchedSetAttr(id, &attributes, 0); err != nil && !errors.Is(err, unix.ESRCH) {
				return fmt.Errorf("steps may come late on a busy host, because raising the agent's priority needs CAP_SYS_NICE: %w", err)
			}
		}
	}
	return nil
}
