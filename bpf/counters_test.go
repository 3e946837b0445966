package bpf

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"tailor/internal/cgroupfs"
	"tailor/internal/pmu"
	"tailor/internal/testenv"
)

const spinScript = "while :; do :; done"

// clockAsCycles stands in for a PMU: the CPU clock counts like a 1 GHz cycle counter.
var clockAsCycles = perfEvent{event: pmu.Cycles, kind: unix.PERF_TYPE_SOFTWARE, config: unix.PERF_COUNT_SW_CPU_CLOCK}

func openCounters(t testing.TB, events []perfEvent, tryTimes bool) *Counters {
	t.Helper()
	return openCountersFor(t, events, tryTimes, maxThreads)
}

func openCountersFor(t testing.TB, events []perfEvent, tryTimes bool, threads uint64) *Counters {
	t.Helper()
	testenv.Root(t)
	counters, err := loadCountersWith(counterOptions{events, tryTimes, func(int) time.Duration { return shortestTimer }, threads})
	if err != nil {
		t.Fatalf("%+v", err)
	}
	t.Cleanup(func() {
		if err := counters.Close(); err != nil {
			t.Error(err)
		}
	})
	return counters
}

func track(t testing.TB, counters *Counters, group *cgroupfs.Scratch) *Counter {
	t.Helper()
	counter, err := counters.Track(group.Dir())
	if err != nil {
		t.Fatal(err)
	}
	return counter
}

func startScript(t testing.TB, group *cgroupfs.Scratch, script string) *exec.Cmd {
	t.Helper()
	command := group.Command(t.Context(), "/bin/sh", "-c", script)
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = command.Wait() }) // it was killed
	return command
}

func writeCgroupFile(t testing.TB, path, value string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(value), 0); err != nil {
		t.Fatal(err)
	}
}

// lastCPU returns the highest CPU that is online.
func lastCPU(t testing.TB) string {
	t.Helper()
	online, err := onlineCPUs()
	if err != nil {
		t.Fatal(err)
	}
	return strconv.Itoa(online[len(online)-1])
}

// kernelCPU returns the CPU time in the group's cpu.stat.
func kernelCPU(t testing.TB, group *cgroupfs.Scratch) time.Duration {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(group.Dir(), "cpu.stat"))
	if err != nil {
		t.Fatal(err)
	}
	var micros int64
	if _, err := fmt.Sscanf(string(text), "usage_usec %d", &micros); err != nil {
		t.Fatal(err)
	}
	return time.Duration(micros) * time.Microsecond
}

// pollUntil tries a check until it has nothing to complain of.
func pollUntil(t testing.TB, check func() (complaint string)) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		complaint := check()
		if complaint == "" {
			return
		}
		if time.Now().After(deadline) {
			t.Fatal(complaint)
		}
	}
}

func awaitCPU(t testing.TB, group *cgroupfs.Scratch, more time.Duration) {
	t.Helper()
	goal := kernelCPU(t, group) + more
	pollUntil(t, func() string {
		if kernelCPU(t, group) < goal {
			return "the workload gets no CPU"
		}
		return ""
	})
}

// freeze stops the group, so that its counts stand still.
func freeze(t testing.TB, group *cgroupfs.Scratch) {
	t.Helper()
	writeCgroupFile(t, filepath.Join(group.Dir(), "cgroup.freeze"), "1")
	pollUntil(t, func() string {
		if events, _ := os.ReadFile(filepath.Join(group.Dir(), "cgroup.events")); !strings.Contains(string(events), "frozen 1") {
			return "the group does not freeze"
		}
		return ""
	})
}

func thaw(t testing.TB, group *cgroupfs.Scratch) {
	t.Helper()
	writeCgroupFile(t, filepath.Join(group.Dir(), "cgroup.freeze"), "0")
}

func readUsage(counter *Counter) (usage Usage) {
	counter.Read(&usage)
	return usage
}

func disagreement(what string, got, want time.Duration, tolerance float64) string {
	if math.Abs(float64(got-want)) > tolerance*float64(want) {
		return fmt.Sprintf("%s is %v, and the kernel says %v", what, got, want)
	}
	return ""
}

func TestCPUTimeAgreesWithCPUStat(t *testing.T) {
	for name, script := range map[string]string{
		"spinner":   spinScript,
		"switching": "yes | cat >/dev/null",
		"waking":    "while :; do sleep 0.001; done",
		"forking":   "while :; do (:); done",
	} {
		t.Run(name, func(t *testing.T) {
			parent := testenv.Scratch(t)
			counter := track(t, openCounters(t, nil, true), parent)
			// The descendant is made after tracking began.
			startScript(t, testenv.Child(t, testenv.Child(t, parent, "a"), "b"), script)
			awaitCPU(t, parent, 50*time.Millisecond)
			pollUntil(t, func() string {
				freeze(t, parent)
				before := kernelCPU(t, parent)
				readUsage(counter)
				thaw(t, parent)
				awaitCPU(t, parent, 300*time.Millisecond)
				freeze(t, parent)
				got, want := readUsage(counter).CPU, kernelCPU(t, parent)-before
				t.Logf("%v against %v", got, want)
				return disagreement("CPU time", got, want, 0.02)
			})
		})
	}
}

// The spinner runs before tracking begins, and goes on running through every read.
func TestEachIntervalOfASpinnerIsRight(t *testing.T) {
	group := testenv.Scratch(t)
	startScript(t, group, spinScript)
	awaitCPU(t, group, 50*time.Millisecond)
	counter := track(t, openCounters(t, nil, true), group)

	right := 0
	pollUntil(t, func() string {
		before := kernelCPU(t, group)
		readUsage(counter)
		time.Sleep(110 * time.Millisecond)
		want := kernelCPU(t, group) - before
		got := readUsage(counter).CPU
		t.Logf("%v against %v", got, want)
		// cpu.stat itself moves only with the scheduler's tick.
		if (got - want).Abs() > 5*time.Millisecond {
			return fmt.Sprintf("CPU time is %v, and the kernel says %v", got, want)
		}
		if right++; right < 4 {
			return "too few intervals are right"
		}
		return ""
	})
}

// The scheduler adds to a running thread's total only at its tick, which a CPU may not even have.
func TestASpinnerIsReadBetweenTicks(t *testing.T) {
	group := testenv.Scratch(t)
	if runtime.NumCPU() < 2 {
		testenv.Unavailable(t, "needs two CPUs")
	}
	counter := track(t, openCounters(t, nil, true), group)
	writeCgroupFile(t, group.CPUSetFile("cpuset.cpus"), lastCPU(t))
	startScript(t, group, spinScript)
	runtime.LockOSThread() // the thread ends with the test
	stayOn(t, 0)
	pollUntil(t, func() string {
		readUsage(counter)
		for range 5 {
			_ = unix.Nanosleep(&unix.Timespec{Nsec: 200_000}, nil) // a shorter sleep does as well
			if usage := readUsage(counter); usage.CPU < usage.Elapsed/2 {
				return fmt.Sprintf("a spinner's usage is %+v", usage)
			}
		}
		return ""
	})
}

func TestNestedCgroupsComeAndGo(t *testing.T) {
	parent := testenv.Scratch(t)
	busy, quiet := testenv.Child(t, parent, "busy"), testenv.Child(t, parent, "quiet")
	counters := openCounters(t, nil, true)
	outer, sibling := track(t, counters, parent), track(t, counters, quiet)
	startScript(t, busy, spinScript)
	awaitCPU(t, parent, 100*time.Millisecond)

	inner, twin := track(t, counters, busy), track(t, counters, busy)
	if err := twin.Close(); err != nil {
		t.Fatal(err)
	}
	awaitCPU(t, parent, 200*time.Millisecond)
	if got := readUsage(inner).CPU; got < 150*time.Millisecond {
		t.Errorf("the inner cgroup has %v of its 200ms", got)
	}
	if err := inner.Close(); err != nil {
		t.Fatal(err)
	}
	heir := track(t, counters, testenv.Child(t, parent, "heir"))
	awaitCPU(t, parent, 200*time.Millisecond)
	freeze(t, parent)

	if complaint := disagreement("CPU time", readUsage(outer).CPU, kernelCPU(t, parent), 0.15); complaint != "" {
		t.Error(complaint)
	}
	for _, empty := range []*Counter{sibling, heir} {
		if usage := readUsage(empty); usage.CPU != 0 || usage.Wait != 0 {
			t.Errorf("%s is empty, but has %+v", empty.own.dir, usage)
		}
	}
}

func TestWaitAgreesWithSchedstat(t *testing.T) {
	group := testenv.Scratch(t)
	writeCgroupFile(t, group.CPUSetFile("cpuset.cpus"), lastCPU(t))
	counter := track(t, openCounters(t, nil, true), group)
	spinners := []*exec.Cmd{startScript(t, group, spinScript), startScript(t, group, spinScript), startScript(t, group, spinScript)}
	kernelWait := func() (sum time.Duration) {
		for _, spinner := range spinners {
			text, err := os.ReadFile(fmt.Sprintf("/proc/%d/schedstat", spinner.Process.Pid))
			var ran, waited time.Duration
			if _, scanErr := fmt.Sscan(string(text), &ran, &waited); scanErr != nil {
				t.Fatal(err, scanErr)
			}
			sum += waited
		}
		return sum
	}
	pollUntil(t, func() string {
		freeze(t, group)
		before := kernelWait()
		readUsage(counter)
		thaw(t, group)
		awaitCPU(t, group, 300*time.Millisecond)
		freeze(t, group)
		got, want := readUsage(counter).Wait, kernelWait()-before
		t.Logf("%v against %v", got, want)
		return disagreement("wait", got, want, 0.02)
	})
}

func TestWaitShowsWhileAThreadIsStillStarved(t *testing.T) {
	parent := testenv.Scratch(t)
	writeCgroupFile(t, parent.CPUSetFile("cpuset.cpus"), lastCPU(t))
	starved, hog := testenv.Child(t, parent, "starved"), testenv.Child(t, parent, "hog")
	counter := track(t, openCounters(t, nil, true), starved)
	startScript(t, starved, spinScript)
	startScript(t, hog, spinScript)
	awaitCPU(t, starved, 20*time.Millisecond)
	writeCgroupFile(t, starved.CPUFile("cpu.idle"), "1")
	pollUntil(t, func() string {
		readUsage(counter)
		time.Sleep(100 * time.Millisecond)
		if usage := readUsage(counter); usage.CPU != 0 || usage.Wait < usage.Elapsed/2 || usage.Wait > usage.Elapsed*3/2 {
			return fmt.Sprintf("one thread is starved, but the usage is %+v", usage)
		}
		return ""
	})
}

func TestHostCountsEveryCgroupOnce(t *testing.T) {
	tracked, untracked := testenv.Scratch(t), testenv.Scratch(t)
	counters := openCounters(t, nil, true)
	track(t, counters, tracked)
	startScript(t, tracked, spinScript)
	startScript(t, untracked, spinScript)
	read := func() (busy float64, used time.Duration) {
		if err := counters.Mend(); err != nil {
			t.Fatal(err)
		}
		return counters.ReadHost(), kernelCPU(t, tracked) + kernelCPU(t, untracked)
	}
	pollUntil(t, func() string {
		began := time.Now()
		_, before := read()
		awaitCPU(t, untracked, 200*time.Millisecond)
		busy, after := read()
		if least := 0.9 * float64(after-before) / float64(time.Since(began)); busy < least || busy > 1.1*float64(runtime.NumCPU()) {
			return fmt.Sprintf("%.2f cores were busy, want from %.2f to %d", busy, least, runtime.NumCPU())
		}
		return ""
	})
}

// The process has several threads, and has used the CPU before each move.
func TestAMovedProcessIsChargedWhereItRan(t *testing.T) {
	outside, first, second := testenv.Scratch(t), testenv.Scratch(t), testenv.Scratch(t)
	counters := openCounters(t, nil, true)
	tracked := map[*cgroupfs.Scratch]*Counter{first: track(t, counters, first), second: track(t, counters, second)}
	pid := startThreads(t, outside, 0, 2)
	// The kernel reports a move once it is complete, which on a busy host can be well after it began.
	pollUntil(t, func() (complaint string) {
		before := map[*cgroupfs.Scratch]time.Duration{first: kernelCPU(t, first), second: kernelCPU(t, second)}
		for _, group := range []*cgroupfs.Scratch{outside, first, second, outside} {
			writeCgroupFile(t, filepath.Join(group.Dir(), "cgroup.procs"), strconv.Itoa(pid))
			awaitCPU(t, group, 200*time.Millisecond)
		}
		for group, counter := range tracked {
			got, want := readUsage(counter).CPU, kernelCPU(t, group)-before[group]
			t.Logf("%v against %v", got, want)
			complaint += disagreement("CPU time", got, want, 0.1)
		}
		return complaint
	})
}

// Virtual machines keep their CPUs' threads in such cgroups, apart from the process's first.
func TestAThreadedCgroupIsCounted(t *testing.T) {
	domain := testenv.Scratch(t)
	pid := startThreads(t, domain, 0, 1)
	threaded := &cgroupfs.Scratch{Mounts: domain.Mounts, Name: filepath.Join(domain.Name, "threaded")}
	if err := os.Mkdir(threaded.Dir(), 0o755); err != nil {
		t.Fatal(err)
	}
	writeCgroupFile(t, filepath.Join(threaded.Dir(), "cgroup.type"), "threaded")
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	if err != nil {
		t.Fatal(err)
	}
	for _, thread := range threads {
		if thread.Name() != strconv.Itoa(pid) {
			writeCgroupFile(t, filepath.Join(threaded.Dir(), "cgroup.threads"), thread.Name())
		}
	}
	counter := track(t, openCounters(t, nil, true), threaded)
	pollUntil(t, func() string {
		if readUsage(counter).CPU == 0 {
			return "none of its threads is counted"
		}
		return ""
	})
}

func TestThreadsWithoutRoomAreReportedAndTakenUpLater(t *testing.T) {
	crowd, late := testenv.Scratch(t), testenv.Scratch(t)
	counters := openCountersFor(t, nil, true, 4)
	track(t, counters, crowd)
	counter := track(t, counters, late)
	pid := startThreads(t, crowd, 8, 0)
	startScript(t, late, spinScript)
	awaitCPU(t, late, 20*time.Millisecond)
	if err := counters.Mend(); !errors.Is(err, ErrTooManyThreads) || !readUsage(counter).Partial {
		t.Errorf("with the table full, the usage should be partial, and Mend says %v", err)
	}
	writeCgroupFile(t, filepath.Join(testenv.Scratch(t).Dir(), "cgroup.procs"), strconv.Itoa(pid))
	pollUntil(t, func() string {
		if err, usage := counters.Mend(), readUsage(counter); err != nil || usage.CPU == 0 || usage.Partial {
			return fmt.Sprintf("the spinner is still left out: %v", err)
		}
		return ""
	})
}

// Far more threads pass through than there is room for at once.
func TestEndedThreadsMakeRoom(t *testing.T) {
	group := testenv.Scratch(t)
	counters := openCountersFor(t, nil, true, 4)
	counter := track(t, counters, group)
	counted := 0
	pollUntil(t, func() string {
		if err := startScript(t, group, ":").Wait(); err != nil {
			t.Fatal(err)
		}
		if readUsage(counter).CPU > 0 {
			counted++
		}
		if counted < 12 {
			return fmt.Sprintf("only %d processes were counted", counted)
		}
		return ""
	})
}

const threadsVariable = "TAILOR_TEST_THREADS"

// startThreads runs TestHoldThreads in a group, and returns its process id once the threads are there.
func startThreads(t testing.TB, group *cgroupfs.Scratch, asleep, spinning int) int {
	t.Helper()
	command := group.Command(t.Context(), os.Args[0], "-test.run=^TestHoldThreads$")
	command.Env = append(os.Environ(), fmt.Sprint(threadsVariable, "=", asleep, spinning))
	output, err := command.StdoutPipe()
	if err := cmp.Or(err, command.Start()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = command.Wait() }) // it was killed
	if _, err := output.Read(make([]byte, 1)); err != nil {
		t.Fatal(err)
	}
	return command.Process.Pid
}

// TestHoldThreads is the process that startThreads runs.
func TestHoldThreads(*testing.T) {
	var asleep, spinning int
	if _, err := fmt.Sscan(os.Getenv(threadsVariable), &asleep, &spinning); err != nil {
		return
	}
	var started sync.WaitGroup
	started.Add(asleep + spinning)
	for i := range asleep + spinning {
		go func() {
			runtime.LockOSThread()
			for started.Done(); i >= asleep; {
				continue
			}
			time.Sleep(time.Hour)
		}()
	}
	started.Wait()
	fmt.Println()
	time.Sleep(time.Hour)
}

// The dummy event counts like one that a hypervisor only pretends to have.
func TestEventsAreScaledToCPUTime(t *testing.T) {
	for name, tryTimes := range map[string]bool{"with times": true, "pinned": false} {
		t.Run(name, func(t *testing.T) {
			group := testenv.Scratch(t)
			counter := track(t, openCounters(t, []perfEvent{
				clockAsCycles,
				{event: pmu.CacheMisses, kind: unix.PERF_TYPE_SOFTWARE, config: unix.PERF_COUNT_SW_DUMMY},
				{event: pmu.Instructions, kind: unix.PERF_TYPE_SOFTWARE, config: math.MaxUint16},
			}, tryTimes), group)
			startScript(t, group, spinScript)
			pollUntil(t, func() string {
				awaitCPU(t, group, 100*time.Millisecond)
				usage := readUsage(counter)
				for event := pmu.Instructions; event < pmu.Events; event++ {
					if count, present := usage.Events.Get(event); present {
						t.Fatalf("%v is %v, want it absent", event, count)
					}
				}
				cycles, _ := usage.Events.Get(pmu.Cycles)
				return disagreement("the clock event", time.Duration(cycles), usage.CPU, 0.05)
			})
		})
	}
}

func TestHardwareEventsArePresentOnlyWithAPMU(t *testing.T) {
	group := testenv.Scratch(t)
	counters := openCounters(t, hardwareEvents(), true)
	counter := track(t, counters, group)
	startScript(t, group, spinScript)
	pollUntil(t, func() string {
		awaitCPU(t, group, 50*time.Millisecond)
		usage := readUsage(counter)
		ipc, present := usage.Events.Ratio(pmu.Instructions, pmu.Cycles)
		t.Logf("events %+v, IPC %.2f", counters.events, ipc)
		if present != counters.HasPMU() {
			return fmt.Sprintf("HasPMU is %v, but the usage is %+v", counters.HasPMU(), usage)
		}
		return ""
	})
}

func TestImplausibleRatesAreRefused(t *testing.T) {
	for _, c := range []struct {
		event pmu.Event
		rate  float64
		want  bool
	}{
		{pmu.Cycles, 3.2, true}, {pmu.Cycles, 0, false}, {pmu.Cycles, 4000, false},
		{pmu.Instructions, 20, true}, {pmu.Instructions, 0, false},
		{pmu.CacheMisses, 0, true}, {pmu.CacheMisses, 1e9, false},
	} {
		if got := plausible(c.event, c.rate); got != c.want {
			t.Errorf("plausible(%v, %v) = %v", c.event, c.rate, got)
		}
	}
}

// Closing a CPU's timer leaves it as going offline and back does.
func TestMendRestartsAStoppedTimer(t *testing.T) {
	counters := openCounters(t, []perfEvent{clockAsCycles}, true)
	counters.cpus[0].close()
	awaitMended(t, counters, 0)
}

func awaitMended(t *testing.T, counters *Counters, cpu int) {
	t.Helper()
	before := counters.cpus[cpu].timerRuns
	pollUntil(t, func() string {
		if err := counters.Mend(); err != nil {
			t.Fatal(err)
		}
		if counters.cpus[cpu].timerRuns < before+10 {
			return "the timer stays stopped"
		}
		return ""
	})
}

func TestReadingCountersDoesNotAllocate(t *testing.T) {
	counters := openCounters(t, hardwareEvents(), true)
	counter := track(t, counters, testenv.Scratch(t))
	var usage Usage
	if n := testing.AllocsPerRun(100, func() { counter.Read(&usage); counters.ReadHost() }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
