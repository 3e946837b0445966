package bpf

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

//go:generate ./generate.sh counters

// The slots below firstSlot are the idle task's and the untracked cgroups'.
const (
	idleSlot  = 0
	firstSlot = 2
	slotCount = len(countersCpuRow{}.Slots)
)

// Counters measures CPU time, run-queue wait and hardware events for any number of cgroups, with one
// set of programs. Its methods are safe for concurrent use.
type Counters struct {
	objects   countersObjects
	switches  link.Link
	rows      []countersCpuRow
	eventRows []countersEventRow
	events    []perfEvent // the hardware events that this host has
	period    time.Duration

	// changing is held through system calls, and never by a reader.
	changing   sync.Mutex
	cpus       []cpuTimer
	slots      [slotCount]*slot
	generation uint32

	mu       sync.Mutex // guards what follows, and every Counter
	counters []*Counter
	host     struct{ busy, at int64 }
}

const shortestTimer = 25 * time.Millisecond

// timerPeriod keeps the timers of all CPUs together to 200 interrupts a second. CPU time does not
// depend on it; it sets how soon a thread shows as starved before it has run again.
func timerPeriod(cpus int) time.Duration {
	return max(shortestTimer, time.Duration(cpus)*time.Second/200)
}

// LoadCounters loads and attaches the programs. Call Mend about once a second, and Close at the end.
func LoadCounters() (*Counters, error) {
	return loadCountersWith(hardwareEvents(), true, timerPeriod)
}

func loadCountersWith(wanted []perfEvent, tryTimes bool, period func(cpus int) time.Duration) (_ *Counters, err error) {
	online, err := onlineCPUs()
	if err != nil {
		return nil, err
	}
	c := &Counters{period: period(len(online))}
	c.events = slices.DeleteFunc(wanted, func(e perfEvent) bool { return !e.available(online[0]) })
	var rejected *ebpf.VerifierError
	if tryTimes {
		err = c.load(true)
	}
	// Some kernels refuse the helper that says for how long an event was counted.
	if !tryTimes || errors.As(err, &rejected) {
		c.events = pin(c.events)
		err = c.load(false)
	}
	if err != nil {
		return nil, explain(err)
	}
	if err := c.start(online); err != nil {
		return nil, errors.Join(explain(err), c.Close())
	}
	return c, nil
}

func (c *Counters) load(canReadTimes bool) error {
	possible, err := ebpf.PossibleCPU()
	if err != nil {
		return err
	}
	spec, err := loadCounters()
	if err != nil {
		return err
	}
	spec.Maps["cpu_rows"].MaxEntries = uint32(possible)
	var mask uint32
	for _, e := range c.events {
		mask |= 1 << e.event
	}
	return errors.Join(
		spec.Variables["event_mask"].Set(mask),
		spec.Variables["can_read_times"].Set(canReadTimes),
		spec.Variables["timer_ns"].Set(uint64(c.period)),
		spec.LoadAndAssign(&c.objects, nil))
}

func (c *Counters) start(online []int) (err error) {
	if c.rows, err = mapArray[countersCpuRow](c.objects.CpuRows); err != nil {
		return err
	}
	if c.eventRows, err = mapArray[countersEventRow](c.objects.EventRows); err != nil {
		return err
	}
	// Zero is the tag of an empty cache entry.
	if err := c.emptyCaches(); err != nil {
		return err
	}
	if c.switches, err = link.AttachTracing(link.TracingOptions{Program: c.objects.OnSwitch}); err != nil {
		return fmt.Errorf("attach to sched_switch: %w", err)
	}
	c.cpus = make([]cpuTimer, len(c.rows))
	for _, cpu := range online {
		if err := c.watchCPU(cpu); err != nil {
			return err
		}
	}
	c.ReadHost()
	return nil
}

// HasPMU reports whether any hardware event can be counted.
func (c *Counters) HasPMU() bool { return len(c.events) > 0 }

// ReadHost returns the cores that were busy since its last call.
func (c *Counters) ReadHost() float64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := monotonicNow()
	var busy int64
	for cpu := range c.rows {
		row := &c.rows[cpu]
		busy += row.stopwatch(&row.Busy, now)
	}
	busy = max(busy, c.host.busy)
	cores := float64(busy-c.host.busy) / float64(max(now-c.host.at, 1))
	c.host.busy, c.host.at = busy, now
	return cores
}

// stopwatch returns the nanoseconds on one of the row's stopwatches, as c/counters.c encodes them.
func (row *countersCpuRow) stopwatch(watch *int64, now int64) int64 {
	word := atomic.LoadInt64(watch)
	if word&1 == 0 {
		return word >> 1
	}
	return word>>1 + now - int64(atomic.LoadUint64(&row.LostNs))
}

// monotonicNow reads the clock of bpf_ktime_get_ns.
func monotonicNow() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // cannot fail for this clock
	return now.Nano()
}

func (c *Counters) emptyCaches() error {
	c.generation++
	return c.objects.Generation.Set(c.generation)
}

// catchUp makes a CPU look at the thread that it is running. It waits for one interrupt.
func (c *Counters) catchUp(cpu int) error {
	_, err := c.objects.CatchUp.Run(&ebpf.RunOptions{Flags: unix.BPF_F_TEST_RUN_ON_CPU, CPU: uint32(cpu)})
	if errors.Is(err, unix.ENXIO) { // it has gone offline
		return nil
	}
	return err
}

// Close detaches the programs. No Counter may be used afterwards.
func (c *Counters) Close() error {
	c.changing.Lock()
	defer c.changing.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	for cpu := range c.cpus {
		c.cpus[cpu].close()
	}
	err := errors.Join(unmapArray(c.rows), unmapArray(c.eventRows))
	c.rows, c.eventRows, c.cpus = nil, nil, nil
	for _, closer := range []io.Closer{c.switches, &c.objects} {
		if closer != nil {
			err = errors.Join(err, closer.Close())
		}
	}
	return err
}
