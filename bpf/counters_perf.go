package bpf

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
	"k8s.io/utils/cpuset"

	"tailor/internal/pmu"
)

// perfEvent is how the kernel names one of our events.
type perfEvent struct {
	event  pmu.Event
	kind   uint32
	config uint64
	pinned bool
}

// hardwareEvents lists the events to try.
func hardwareEvents() []perfEvent {
	const readMisses = unix.PERF_COUNT_HW_CACHE_OP_READ<<8 | unix.PERF_COUNT_HW_CACHE_RESULT_MISS<<16
	events := []perfEvent{
		{event: pmu.Cycles, kind: unix.PERF_TYPE_HARDWARE, config: unix.PERF_COUNT_HW_CPU_CYCLES},
		{event: pmu.Instructions, kind: unix.PERF_TYPE_HARDWARE, config: unix.PERF_COUNT_HW_INSTRUCTIONS},
		{event: pmu.CacheMisses, kind: unix.PERF_TYPE_HARDWARE, config: unix.PERF_COUNT_HW_CACHE_MISSES},
		{event: pmu.RefCycles, kind: unix.PERF_TYPE_HARDWARE, config: unix.PERF_COUNT_HW_REF_CPU_CYCLES},
		{event: pmu.Branches, kind: unix.PERF_TYPE_HARDWARE, config: unix.PERF_COUNT_HW_BRANCH_INSTRUCTIONS},
		{event: pmu.BranchMisses, kind: unix.PERF_TYPE_HARDWARE, config: unix.PERF_COUNT_HW_BRANCH_MISSES},
		{event: pmu.L1DMisses, kind: unix.PERF_TYPE_HW_CACHE, config: unix.PERF_COUNT_HW_CACHE_L1D | readMisses},
		{event: pmu.L1IMisses, kind: unix.PERF_TYPE_HW_CACHE, config: unix.PERF_COUNT_HW_CACHE_L1I | readMisses},
	}
	if code := retiredOpsCode(); code != 0 {
		events = append(events, perfEvent{event: pmu.MicroOps, kind: unix.PERF_TYPE_RAW, config: code})
	}
	return events
}

// retiredOpsCode returns the raw code for retired micro-operations, which have no generic event, or 0.
func retiredOpsCode() uint64 {
	if runtime.GOARCH == "arm64" {
		return 0x3a // OP_RETIRED
	}
	// Unlike /proc/cpuinfo, this does not grow with the number of CPUs.
	alias, _ := os.ReadFile("/sys/devices/system/cpu/modalias")
	switch {
	case strings.Contains(string(alias), "ven0000"): // Intel
		return 0x02c2
	case strings.Contains(string(alias), "ven0002"): // AMD
		return 0xc1
	}
	return 0
}

// pin prepares events for a kernel that cannot say for how long each was counted. A pinned event is
// never multiplexed, but it keeps its counter from other tools, so only the most useful are kept.
func pin(events []perfEvent) []perfEvent {
	events = slices.DeleteFunc(events, func(e perfEvent) bool { return e.event > pmu.RefCycles })
	for i := range events {
		events[i].pinned = true
	}
	return events
}

func (e perfEvent) open(cpu int) (int, error) {
	attr := unix.PerfEventAttr{Type: e.kind, Config: e.config}
	if e.pinned {
		attr.Bits = unix.PerfBitPinned
	}
	return openOnCPU(attr, cpu)
}

// available returns those of the events that a CPU can count.
func available(events []perfEvent, cpu int) (present []perfEvent, err error) {
	for _, e := range events {
		fd, err := e.open(cpu)
		// A want of rights must not pass for a want of counters.
		if errors.Is(err, os.ErrPermission) {
			return nil, err
		}
		if err == nil && unix.Close(fd) == nil {
			present = append(present, e)
		}
	}
	return present, nil
}

func openOnCPU(attr unix.PerfEventAttr, cpu int) (int, error) {
	attr.Size = uint32(unsafe.Sizeof(attr))
	return unix.PerfEventOpen(&attr, -1, cpu, -1, unix.PERF_FLAG_FD_CLOEXEC)
}

func onlineCPUs() ([]int, error) {
	text, err := os.ReadFile("/sys/devices/system/cpu/online")
	if err != nil {
		return nil, err
	}
	online, err := cpuset.Parse(strings.TrimSpace(string(text)))
	return online.List(), err
}

const shortestTimer = 25 * time.Millisecond

// timerPeriod keeps the timers of all CPUs together to 200 interrupts a second.
func timerPeriod(cpus int) time.Duration {
	return max(shortestTimer, time.Duration(cpus)*time.Second/200)
}

// sampleEvents starts the only programs that cost every cgroup something.
func (c *Counters) sampleEvents(online []int) (err error) {
	if c.rows, err = mapArray[countersCpuRow](c.objects.CpuRows); err != nil {
		return err
	}
	if c.eventRows, err = mapArray[countersEventRow](c.objects.EventRows); err != nil {
		return err
	}
	switches, err := link.AttachTracing(link.TracingOptions{Program: c.objects.OnSwitch})
	if err != nil {
		return fmt.Errorf("attach to sched_switch: %w", err)
	}
	c.links, c.cpus = append(c.links, switches), make([]cpuTimer, len(c.rows))
	for _, cpu := range online {
		if err := c.watchCPU(cpu); err != nil {
			return err
		}
	}
	return nil
}

// cpuTimer is one CPU's timer.
type cpuTimer struct {
	timer     *os.File
	timerRuns uint64 // at the last look
	lookedAt  int64
}

func (e *cpuTimer) close() {
	if e.timer != nil {
		_ = e.timer.Close() // nothing was written
		e.timer = nil
	}
}

// watchCPU opens a CPU's events, in place of any that it had.
func (c *Counters) watchCPU(cpu int) error {
	state := &c.cpus[cpu]
	state.close()
	o := &c.objects
	maps := [pmu.Events]*ebpf.Map{
		o.Cycles, o.Instructions, o.CacheMisses, o.RefCycles, o.Branches, o.BranchMisses, o.L1dMisses, o.L1iMisses, o.MicroOps,
	}
	for _, e := range c.events {
		// On a CPU that lacks an event, as one kind of core may, the others' rate stands in.
		fd, err := e.open(cpu)
		if err != nil {
			continue
		}
		// The map keeps the event alive.
		err = maps[e.event].Put(uint32(cpu), uint32(fd))
		if err = errors.Join(err, unix.Close(fd)); err != nil {
			return fmt.Errorf("count %v on CPU %d: %w", e.event, cpu, err)
		}
	}
	timer := unix.PerfEventAttr{Type: unix.PERF_TYPE_SOFTWARE, Config: unix.PERF_COUNT_SW_CPU_CLOCK, Sample: uint64(c.period)}
	fd, err := openOnCPU(timer, cpu)
	if errors.Is(err, unix.ENODEV) { // it has gone offline
		return nil
	}
	if err == nil {
		state.timer, state.lookedAt = os.NewFile(uintptr(fd), "cpu-clock"), clock()
		err = unix.IoctlSetInt(fd, unix.PERF_EVENT_IOC_SET_BPF, c.objects.OnTimer.FD())
	}
	if err != nil {
		return fmt.Errorf("attach to the clock event of CPU %d: %w", cpu, err)
	}
	return nil
}

// mendTimers opens the events of CPUs that have come online. A CPU loses its events for good when it goes
// offline, however briefly, so the sign is a timer that has stopped.
func (c *Counters) mendTimers() error {
	now := clock()
	var stopped []int
	for cpu := range c.cpus {
		state := &c.cpus[cpu]
		if runs := atomic.LoadUint64(&c.rows[cpu].TimerRuns); runs != state.timerRuns {
			state.timerRuns, state.lookedAt = runs, now
		} else if now-state.lookedAt > 3*int64(c.period) {
			stopped = append(stopped, cpu)
		}
	}
	if len(stopped) == 0 {
		return nil
	}
	online, err := onlineCPUs()
	for _, cpu := range stopped {
		if slices.Contains(online, cpu) {
			err = errors.Join(err, c.watchCPU(cpu))
		}
	}
	return err
}
