// Package colocation compares ways of sharing a real machine between a service and batch work.
//
// Every trial gets new cgroups and processes, and within a repeat all contenders get the same arrivals.
// The load and the target follow from the server's cost when it runs alone, before any contender has
// run. Latency and QoS are the client's, and allocations are read from the kernel, not from the agent.
package colocation

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"tailor/agent/topology"
	"tailor/bench/loadgen"
	"tailor/bench/rig"
	"tailor/bench/workload"
	"tailor/bpf"
)

const (
	percentile = 99
	// targetCosts is the target as a multiple of a request's CPU time. Queueing alone reaches it on one
	// CPU that is about 70% busy.
	targetCosts = 10
	// lowLoad and peakLoad are shares of what the server could do with all its CPUs.
	lowLoad, peakLoad = 0.1, 0.6
	// calibration is how long the server and the batch job are each measured alone.
	calibration = 2 * time.Second
)

// Servers are the programs that can play the service. The working set of bench-8mib lives in the
// last-level cache, where batch work can evict it even from the idle class.
var Servers = []string{"bench", "bench-8mib", "nginx", "redis"}

// Options are what every experiment needs.
type Options struct {
	Tailor string // the path of the tailor program
	Policy string // the agent's
	Model  string // a model file for the agent, or empty for the embedded one
	CPUs   int    // the most CPUs for the service and batch to share, or 0 for all
}

// Lab is a machine made ready for trials.
type Lab struct {
	// Arena holds the CPUs that the service and batch share.
	Arena topology.Topology
	// Generator holds the load generator's CPUs. On a small machine they are the arena's.
	Generator topology.CPUSet

	rig     *rig.Rig
	options Options
}

// Open prepares a lab for the given contenders. The caller must Close it.
func Open(options Options, chosen []Contender) (*Lab, error) {
	if slices.ContainsFunc(chosen, func(c Contender) bool { return c.isolation != "" }) {
		sockets, err := bpf.LoadSockets()
		if err != nil {
			return nil, fmt.Errorf("%w\n`tailor sim img-dnn` shows the same controller on a simulated host, and needs neither root nor BPF", err)
		}
		if err := sockets.Close(); err != nil {
			return nil, err
		}
	}
	r, err := rig.Open(options.Tailor)
	if err != nil {
		return nil, err
	}
	lab := &Lab{rig: r, options: options}
	lab.Arena, lab.Generator = rig.Divide(r.CPUs, options.CPUs)
	if len(lab.Arena) < 2 {
		return nil, errors.Join(errors.New("sharing a machine takes at least 2 CPUs"), r.Close())
	}
	return lab, nil
}

// Close removes everything that the lab made.
func (l *Lab) Close() error { return l.rig.Close() }

// Layout says what runs where.
func (l *Lab) Layout() string {
	where := "has CPUs " + l.Generator.String() + " to itself"
	if !l.Generator.Intersect(l.Arena.Set()).Empty() {
		where = "runs there too, for want of a spare core"
	}
	return fmt.Sprintf("The service and batch share CPUs %v. The load generator %s.", l.Arena.Set(), where)
}

// Setup is a server and a batch job, measured alone.
type Setup struct {
	Server string `json:"server"`
	Batch  string `json:"batch"`
	// Cost is the CPU time of a request, and Target the limit for p99.
	Cost   loadgen.Micros `json:"cost_us"`
	Target loadgen.Micros `json:"target_us"`
	// Low and Peak are the rates between which the usual load moves.
	Low  float64 `json:"low_rate"`
	Peak float64 `json:"peak_rate"`
	// Static holds the service's CPUs under the static split.
	Static topology.CPUSet `json:"static_cpus"`
	// BatchAlone is the job's work a second on the whole arena.
	BatchAlone float64 `json:"batch_alone"`
}

func (s Setup) String() string {
	return fmt.Sprintf("%s (%v of CPU a request, target p%d within %v) beside the %s job", s.Server, s.Cost, percentile, s.Target, s.Batch)
}

// Wave returns the usual load: five equal parts that are low, rising, at the peak, falling and low.
func (s Setup) Wave(length time.Duration) loadgen.Schedule {
	part := length / 5
	return loadgen.Schedule{
		loadgen.Steady(s.Low, part), {From: s.Low, To: s.Peak, Length: part}, loadgen.Steady(s.Peak, part),
		{From: s.Peak, To: s.Low, Length: part}, loadgen.Steady(s.Low, part),
	}
}

// serverSpec makes requests dearer on a large machine, so that one generator can load it.
func (l *Lab) serverSpec(name string) rig.ServerSpec {
	spec := rig.ServerSpec{Program: name, Workers: len(l.Arena)}
	if name == "redis" {
		spec.Workers = 1
	}
	spec.Cost = time.Millisecond * time.Duration(max(spec.Workers/8, 1))
	return spec
}

// Check reports whether a server and a batch job can be run here.
func (l *Lab) Check(server, batch string) error {
	if !slices.Contains(Servers, server) {
		return fmt.Errorf("no server is called %q: choose from %s", server, strings.Join(Servers, ", "))
	}
	_, err := l.rig.Locate(server)
	return errors.Join(err, workload.CheckBatchKind(batch))
}

// Calibrate measures a server and a batch job, each alone.
func (l *Lab) Calibrate(ctx context.Context, server, batch string) (Setup, error) {
	if err := l.Check(server, batch); err != nil {
		return Setup{}, err
	}
	spec := l.serverSpec(server)
	cost, err := l.costAlone(ctx, spec)
	if err != nil {
		return Setup{}, err
	}
	capacity := float64(spec.Workers) / cost.Seconds()
	setup := Setup{
		Server: server, Batch: batch, Cost: loadgen.InMicros(cost), Target: loadgen.InMicros((targetCosts * cost).Round(100 * time.Microsecond)),
		Low: math.Ceil(lowLoad * capacity), Peak: math.Ceil(peakLoad * capacity), Static: staticShare(l.Arena, peakLoad*float64(spec.Workers)),
	}
	setup.BatchAlone, err = l.batchAlone(ctx, batch)
	return setup, err
}

func (l *Lab) costAlone(ctx context.Context, spec rig.ServerSpec) (cost time.Duration, err error) {
	group, err := l.rig.Group("alone", l.Arena.Set())
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, group.Remove()) }()
	server, err := l.rig.StartServer(ctx, group, spec)
	if err != nil {
		return 0, err
	}
	return l.rig.CPUPerRequest(ctx, server, l.Generator, calibration)
}

func (l *Lab) batchAlone(ctx context.Context, kind string) (rate float64, err error) {
	group, err := l.rig.Group("alone", l.Arena.Set())
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, group.Remove()) }()
	batch, err := l.rig.StartBatch(ctx, group, kind, len(l.Arena))
	if err != nil {
		return 0, err
	}
	start := batch.Progress()
	if err := rig.Sleep(ctx, calibration); err != nil {
		return 0, err
	}
	if rate = batch.RateSince(start); rate == 0 {
		return 0, fmt.Errorf("the %s job did no work in %v alone", kind, calibration)
	}
	return rate, nil
}
