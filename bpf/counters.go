package bpf

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

//go:generate ./generate.sh counters

const (
	// Slot 0 stands for the cgroups that are not tracked.
	firstSlot = 1
	slotCount = len(countersCpuRow{}.RestUntil)

	// maxThreads is how many threads the tracked cgroups can hold together. The C code has it as THREADS.
	maxThreads = 1 << 16

	// sweepLifetime lets the reads of one step share a sweep.
	sweepLifetime = 5 * time.Millisecond
	// restPerSurvey keeps the surveys for a table that stays full to a thousandth of a CPU.
	restPerSurvey = 1000
	longestRest   = 10 * time.Second
)

// ErrTooManyThreads is why a Usage is partial.
var ErrTooManyThreads = fmt.Errorf("some threads are left out, since the measured cgroups hold more than %d", maxThreads)

// Counters measures CPU time, run-queue wait and hardware events for any number of cgroups, with one
// set of programs. Its methods are safe for concurrent use.
type Counters struct {
	objects   countersObjects
	links     []link.Link
	usages    []countersUsage
	rows      []countersCpuRow
	eventRows []countersEventRow
	events    []perfEvent // the hardware events that this host has
	period    time.Duration

	// changing is held through slow system calls, and never by a reader.
	changing   sync.Mutex
	cpus       []cpuTimer // none without events
	slots      [slotCount]*slot
	generation uint32
	skipped    uint64 // runs of the program for births, at the last survey
	restUntil  int64  // no survey is repeated before this

	surveyed atomic.Uint32 // the generation of the last survey that has ended

	mu        sync.Mutex // guards what follows, and every Counter
	counters  []*Counter
	slotsUsed int // none at or beyond this ever was
	sweptAt   int64
	host      hostUsage
}

// counterOptions are what tests vary.
type counterOptions struct {
	events   []perfEvent
	tryTimes bool
	period   func(cpus int) time.Duration
	threads  uint64
}

// LoadCounters loads and attaches the programs. Call Mend about once a second, and Close at the end.
// Counting hardware events, where there is a PMU, costs every context switch of the host something.
func LoadCounters(countEvents bool) (*Counters, error) {
	options := counterOptions{tryTimes: true, period: timerPeriod, threads: maxThreads}
	if countEvents {
		options.events = hardwareEvents()
	}
	return loadCountersWith(options)
}

func loadCountersWith(options counterOptions) (_ *Counters, err error) {
	online, err := onlineCPUs()
	if err != nil {
		return nil, err
	}
	c := &Counters{period: options.period(len(online))}
	if c.events, err = available(options.events, online[0]); err != nil {
		return nil, explain(err)
	}
	var rejected *ebpf.VerifierError
	if options.tryTimes {
		err = c.load(true)
	}
	// Some kernels refuse the helper that says for how long an event was counted.
	if !options.tryTimes || errors.As(err, &rejected) {
		c.events = pin(c.events)
		err = c.load(false)
	}
	if err != nil {
		return nil, explain(err)
	}
	if err = c.followThreads(options.threads); err == nil && c.HasPMU() {
		err = c.sampleEvents(online)
	}
	if err == nil {
		err = c.host.open()
	}
	if err != nil {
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
		spec.LoadAndAssign(&c.objects, nil))
}

func (c *Counters) followThreads(room uint64) (err error) {
	if c.usages, err = mapArray[countersUsage](c.objects.Usages); err != nil {
		return err
	}
	if _, err := c.objects.Stock.Run(&ebpf.RunOptions{Context: room}); err != nil {
		return fmt.Errorf("prepare the table of threads: %w", err)
	}
	for tracepoint, program := range map[string]*ebpf.Program{
		"task_newtask": c.objects.OnBirth, "cgroup_attach_task": c.objects.OnMove, "sched_process_free": c.objects.OnFree,
	} {
		attached, err := link.AttachRawTracepoint(link.RawTracepointOptions{Name: tracepoint, Program: program})
		if err != nil {
			return fmt.Errorf("attach to %s: %w", tracepoint, err)
		}
		c.links = append(c.links, attached)
	}
	return nil
}

// HasPMU reports whether any hardware event can be counted.
func (c *Counters) HasPMU() bool { return len(c.events) > 0 }

// survey gives every thread of the host its slot, after a change to what is tracked.
func (c *Counters) survey() error {
	c.generation++
	if err := c.objects.Generation.Set(c.generation); err != nil {
		return err
	}
	began := clock()
	_, err := c.objects.Survey.Run(nil)
	c.restUntil = began + min((clock()-began)*restPerSurvey, int64(longestRest))
	c.surveyed.Store(c.generation)
	return err
}

// isPartial reports whether a thread of a slot was refused in the last survey, or has been since.
func (c *Counters) isPartial(slot int) bool {
	refusedIn := atomic.LoadUint64(&c.usages[slot].RefusedIn)
	return refusedIn != 0 && refusedIn >= uint64(c.surveyed.Load())
}

// sweep brings the usages up to date, unless that was done just now and after the given time. It returns
// the time that they stand at.
func (c *Counters) sweep(after int64) int64 {
	if now := clock(); c.sweptAt <= after || now-c.sweptAt > int64(sweepLifetime) {
		// Program.Run allocates, and would wake the runtime's monitor thread for a call that never blocks.
		run := struct {
			program uint32
			_       [19]uint32 // the kernel writes its results here
		}{program: uint32(c.objects.Sweep.FD())}
		// It cannot fail while the program is loaded.
		_, _, _ = unix.RawSyscall(unix.SYS_BPF, unix.BPF_PROG_TEST_RUN, uintptr(unsafe.Pointer(&run)), unsafe.Sizeof(run))
		c.sweptAt = now
	}
	return c.sweptAt
}

// Mend does what is too slow for a read: it takes up threads that were missed and CPUs that have come
// online, and looks at what the rest of the host uses.
func (c *Counters) Mend() error {
	c.changing.Lock()
	defer c.changing.Unlock()
	return errors.Join(c.mendThreads(), c.mendTimers(), c.measureRest())
}

func (c *Counters) mendThreads() error {
	partial := func() bool {
		return slices.ContainsFunc(c.slots[:], func(s *slot) bool { return s != nil && c.isPartial(s.index) })
	}
	// The kernel skips a program that interrupts itself.
	births, err := c.objects.OnBirth.Stats()
	if err == nil && (partial() || births.RecursionMisses != c.skipped) && clock() >= c.restUntil {
		c.skipped, err = births.RecursionMisses, c.survey()
	}
	if err == nil && partial() {
		return ErrTooManyThreads
	}
	return err
}

var started = time.Now()

// clock gives nanoseconds of which only differences mean anything, without a system call.
func clock() int64 { return int64(time.Since(started)) }

// monotonicNow reads the clock of bpf_ktime_get_ns.
func monotonicNow() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // cannot fail for this clock
	return now.Nano()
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
	c.host.close()
	err := errors.Join(unmapArray(c.usages), unmapArray(c.rows), unmapArray(c.eventRows))
	for _, attached := range c.links {
		err = errors.Join(err, attached.Close())
	}
	c.usages, c.rows, c.eventRows, c.cpus, c.links = nil, nil, nil, nil, nil
	return errors.Join(err, c.objects.Close())
}
