package monitor

import (
	"errors"
	"io/fs"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"tailor/agent/dpdk"
	"tailor/bpf"
	"tailor/policy"
)

// A service is stalled once requests have waited, and none has finished, for stallMedians times its
// usual latency, within these bounds.
const (
	stallMedians  = 4
	shortestStall = 90 * time.Millisecond
	longestStall  = 900 * time.Millisecond
	// Only a reply ends a stall this long. Otherwise a dead server would look idle once its clients
	// had given up, or their requests had passed the ceiling.
	lastingStall = time.Minute
)

var errMissing = errors.New("the cgroup does not exist")

// Group is one measured cgroup.
type Group struct {
	monitor *Monitor
	spec    Spec

	// Guarded by monitor.changing.
	id     uint64 // of the cgroup that is attached
	look   lookSchedule
	failed bool // the last attempt to attach, which has been logged

	mu sync.Mutex
	attachment
	poller  *dpdk.Poller
	problem error // why there is no attachment
	stale   error // why the last Read was stale
	view    visibility

	readAt        time.Time
	heardAt       time.Time // when traffic was last seen
	traffic       bpf.Traffic
	stuck         time.Duration
	recent, total tally
}

// attachment is the probes on one incarnation of a cgroup.
type attachment struct {
	counter *bpf.Counter
	probe   *bpf.Probe
}

func (a attachment) close() (err error) {
	if a.probe != nil {
		err = a.probe.Close()
	}
	if a.counter != nil {
		err = errors.Join(err, a.counter.Close())
	}
	return err
}

func newGroup(m *Monitor, spec Spec) *Group {
	g := &Group{monitor: m, spec: spec, problem: errMissing, readAt: time.Now()}
	if spec.DPDK != "" {
		g.poller = dpdk.Poll(spec.DPDK)
	}
	return g
}

// follow attaches to the cgroup that is now at the group's path, if that has changed.
func (g *Group) follow() error {
	var status unix.Stat_t
	if err := unix.Stat(g.spec.Dir, &status); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return &fs.PathError{Op: "stat", Path: g.spec.Dir, Err: err}
	}
	if status.Ino == g.id {
		return nil
	}
	// Detaching comes first, so that a cgroup and its predecessor never need two slots.
	if err := g.replace(attachment{}, errMissing); err != nil || status.Ino == 0 {
		return err
	}
	fresh, err := g.attach()
	if err != nil {
		if errors.Is(err, fs.ErrNotExist) { // it has gone again
			return fresh.close()
		}
		return errors.Join(err, fresh.close(), g.replace(attachment{}, err))
	}
	err = g.replace(fresh, nil)
	g.id, g.look = status.Ino, lookSchedule{}
	return err
}

func (g *Group) attach() (a attachment, err error) {
	if a.counter, err = g.monitor.counters.Track(g.spec.Dir); err != nil || g.spec.CountersOnly {
		return a, err
	}
	options := bpf.Options{Ceiling: g.spec.Ceiling, Ports: g.spec.Ports, IgnorePorts: g.spec.IgnorePorts}
	if target := g.spec.Target; target.Latency > 0 {
		options.Target, options.Percentile = target.Latency, target.Percentile
	}
	a.probe, err = g.monitor.sockets.Attach(g.spec.Dir, options)
	return a, err
}

func (g *Group) replace(fresh attachment, problem error) error {
	g.mu.Lock()
	old := g.attachment
	g.attachment, g.problem, g.view = fresh, problem, visibility{}
	g.mu.Unlock()
	g.id = 0
	return old.close()
}

func (g *Group) uses(probe *bpf.Probe) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.probe == probe
}

func (g *Group) close() error {
	if g.poller != nil {
		g.poller.Close()
	}
	return g.replace(attachment{}, fs.ErrClosed)
}

// Read fills in what happened since its last call, or since Add.
func (g *Group) Read(m *policy.Measurement) {
	g.mu.Lock()
	defer g.mu.Unlock()
	now := time.Now()
	elapsed := now.Sub(g.readAt)
	g.readAt = now

	waiting := g.traffic.InFlight > 0
	g.stale = g.measure(m)
	m.Stale = g.stale != nil
	stalled := g.stall(m, waiting, elapsed)
	for _, t := range [...]*tally{&g.recent, &g.total} {
		t.add(m, elapsed)
		t.unrecorded += g.traffic.Unrecorded
		t.aboveCeiling += g.traffic.AboveCeiling
		t.sampled = t.sampled || g.traffic.Sampled
		t.stalled = t.stalled || stalled
	}

	if m.Latency.Count() > 0 || m.InFlight > 0 || m.Packets > 0 {
		g.heardAt = now
	} else if !g.spec.CountersOnly && m.CPU > busyCores {
		m.Approximate = true // whatever it is working on is not being timed
	}
}

// stall reports whether the service is stalled, given that requests were waiting when the interval began.
func (g *Group) stall(m *policy.Measurement, waiting bool, elapsed time.Duration) bool {
	if m.Stale || m.Latency.Count() > 0 || (!waiting || m.InFlight == 0) && g.stuck < lastingStall {
		g.stuck = 0
		return false
	}
	g.stuck += elapsed
	return g.stuck >= shortestStall && g.stuck >= min(stallMedians*g.total.latency.Percentile(50), longestStall)
}

// measure overwrites every field of m but Stale, and returns why they cannot be trusted, if so.
func (g *Group) measure(m *policy.Measurement) error {
	var usage bpf.Usage
	if g.counter != nil {
		g.counter.Read(&usage)
	}
	elapsed := float64(max(usage.Elapsed, 1))
	m.CPU, m.Wait, m.Counters = float64(usage.CPU)/elapsed, float64(usage.Wait)/elapsed, usage.Events

	t := &g.traffic
	if g.probe != nil {
		g.probe.Read(t)
	} else if !g.spec.CountersOnly {
		*t = bpf.Traffic{}
	}
	m.Latency.Reset()
	m.Latency.Merge(&t.Latency)
	m.InFlight, m.Overdue, m.Approximate, m.Overloaded = t.InFlight, t.Overdue, t.Approximate, t.Overloaded
	if g.spec.Target.Latency == 0 {
		m.Overdue = 0
	}
	m.Packets, m.Drops = t.Packets, t.Drops
	if g.poller == nil || g.problem != nil {
		return g.problem
	}
	packets, drops, err := g.poller.Read()
	m.Packets += packets
	m.Drops += drops
	return err
}

// Summary covers the Reads since its last call.
func (g *Group) Summary() Summary {
	g.mu.Lock()
	defer g.mu.Unlock()
	summary := g.summarise(&g.recent, g.stale != nil)
	g.recent = tally{}
	return summary
}

// Total covers every Read.
func (g *Group) Total() Summary {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.summarise(&g.total, g.stale != nil && g.total.measured == 0)
}

func (g *Group) summarise(t *tally, missing bool) Summary {
	summary := t.summary()
	summary.Service = g.spec.Name
	if missing {
		summary.State, summary.Reason = Missing, g.stale.Error()
	} else {
		summary.judge(g.spec.Target, g.view)
	}
	return summary
}
