package agent

import (
	"errors"
	"fmt"
	"time"

	"tailor/agent/cgroup"
	"tailor/agent/control"
	"tailor/agent/monitor"
	"tailor/agent/status"
	"tailor/agent/topology"
	"tailor/internal/pmu"
	"tailor/policy"
)

// host is the live control.Host.
type host struct {
	*agent
	monitor *monitor.Monitor
	cgroups *cgroup.Manager
	ways    ways

	services      []*service // in the config's order
	batch         []*member
	attached      map[string]member // by directory
	planned       []*service        // in the plan's order
	confinedBatch []*cgroup.Group
	pool          topology.CPUSet // the plan's CPUs

	idleClass, disputed, disturbed bool

	observed time.Time
	scratch  policy.Measurement
	carried  *policy.Observation // the earlier seconds of a step that is longer than one
	latest   *policy.Observation

	applyErr      error
	failedApplies int    // in a row
	announced     string // what a dry run last said that it would do
}

// Observe implements control.Host.
func (h *host) Observe(obs *policy.Observation) error {
	h.measure(obs)
	if h.carried != nil && h.carried.Elapsed > 0 && len(h.carried.Services) == len(obs.Services) {
		extend(obs, h.carried)
		h.carried.Elapsed = 0
	}
	obs.IdleClass = h.idleClass
	obs.Disturbed, h.disturbed = h.disturbed || h.disputed || h.ways.overwritten.Swap(false), false
	return nil
}

// measure reads every group, and puts what a controller needs into obs unless that is nil.
func (h *host) measure(obs *policy.Observation) {
	now := time.Now()
	elapsed := now.Sub(h.observed)
	h.observed = now
	var serving, batch float64
	for _, s := range h.services {
		if obs == nil || s.slot < 0 {
			s.measured.Read(&h.scratch)
			continue
		}
		m := &obs.Services[s.slot].Measurement
		s.measured.Read(m)
		serving += m.CPU
		s.stale = s.stale || m.Stale
	}
	for _, b := range h.batch {
		b.measured.Read(&h.scratch)
		batch += h.scratch.CPU
	}
	if busy := h.monitor.ReadHost(); obs != nil {
		obs.Elapsed, obs.BatchCPU, obs.OtherCPU = elapsed, batch, max(busy-serving-batch, 0)
	}
}

// carry measures between the steps of a slow policy, so that there is something to report each second.
func (h *host) carry() {
	if h.carried == nil || len(h.carried.Services) != len(h.planned) {
		h.carried = &policy.Observation{Services: make([]policy.Service, len(h.planned))}
		h.latest = &policy.Observation{Services: make([]policy.Service, len(h.planned))}
	}
	h.measure(h.latest)
	if h.carried.Elapsed > 0 {
		extend(h.latest, h.carried)
	}
	h.carried, h.latest = h.latest, h.carried
}

// extend makes obs cover the interval before it too.
func extend(obs, earlier *policy.Observation) {
	obs.Elapsed += earlier.Elapsed
	weight := float64(earlier.Elapsed) / float64(obs.Elapsed)
	mean := func(now, before float64) float64 { return now + weight*(before-now) }
	obs.BatchCPU, obs.OtherCPU = mean(obs.BatchCPU, earlier.BatchCPU), mean(obs.OtherCPU, earlier.OtherCPU)
	for i := range obs.Services {
		m, before := &obs.Services[i].Measurement, &earlier.Services[i].Measurement
		m.Latency.Merge(&before.Latency)
		m.Packets, m.Drops = m.Packets+before.Packets, m.Drops+before.Drops
		m.CPU, m.Wait = mean(m.CPU, before.CPU), mean(m.Wait, before.Wait)
		m.Stale, m.Approximate, m.Overloaded = m.Stale || before.Stale, m.Approximate || before.Approximate, m.Overloaded || before.Overloaded
		var sums pmu.Counts
		for event := range pmu.Events {
			count, now := m.Counters.Get(event)
			if more, then := before.Counters.Get(event); now && then {
				sums.Set(event, count+more)
			}
		}
		m.Counters = sums
	}
}

// Apply implements control.Host. Batch leaves a CPU before a service is given it, and a service leaves
// one before batch is.
func (h *host) Apply(p *control.Placement) error {
	if h.DryRun {
		h.announce(p)
		return nil
	}
	err := h.cgroups.SetYield(p.BatchIdle)
	for _, batch := range h.confinedBatch {
		if !batch.CPUs().Without(p.Batch.CPUs).Empty() {
			err = errors.Join(err, batch.SetCPUs(p.Batch.CPUs))
		}
	}
	for i, s := range h.planned {
		err = errors.Join(err, s.group.SetCPUs(h.cpusOf(s, p.Services[i].CPUs)))
	}
	for _, batch := range h.confinedBatch {
		err = errors.Join(err, batch.SetCPUs(p.Batch.CPUs))
	}
	if h.ways.groups != nil {
		err = errors.Join(err, h.ways.groups.Apply(p))
	}
	if h.applyErr, h.failedApplies = err, h.failedApplies+1; err == nil {
		h.failedApplies = 0
	}
	return err
}

// cpusOf returns a service's CPUs under a placement. A shared service keeps those that are not
// tailor's to hand out: it may have threads pinned to isolated ones.
func (h *host) cpusOf(s *service, placed topology.CPUSet) topology.CPUSet {
	if s.exclusive {
		return placed
	}
	return placed.Union(s.group.Allowed.Without(h.pool))
}

// announce logs what Apply would have done.
func (h *host) announce(p *control.Placement) {
	describe := func(name string, cpus topology.CPUSet, masks []uint64) string {
		if len(masks) == 0 {
			return fmt.Sprintf("%s on CPUs %v", name, cpus)
		}
		return fmt.Sprintf("%s on CPUs %v with cache masks %x", name, cpus, masks)
	}
	change := describe("batch", p.Batch.CPUs, p.Batch.Masks)
	switch {
	case len(h.confinedBatch) == 0:
		change = "no batch"
	case p.BatchIdle && h.idleClass:
		change += " in the idle class"
	case p.BatchIdle:
		change += " at the lowest weight"
	}
	for i, s := range h.planned {
		change += ", " + describe(s.Name, h.cpusOf(s, p.Services[i].CPUs), p.Services[i].Masks)
	}
	if change != h.announced {
		h.announced = change
		h.Log.Info("dry run: would run " + change)
	}
}

func (h *host) release() error {
	for _, s := range h.services {
		s.slot, s.group, s.processes = -1, nil, processes{}
	}
	h.planned, h.confinedBatch, h.idleClass = nil, nil, false
	return errors.Join(h.cgroups.Release(), h.ways.close())
}

// overwritten counts a write by another program.
func (a *agent) overwritten(path string, account error) {
	a.board.update(func(s *status.Status) { s.Control.Overwrites++ })
	a.faults.note(writerFault, path, account)
}
