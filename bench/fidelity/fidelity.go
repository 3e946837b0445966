// Package fidelity holds the simulator against a real service.
//
// Both sides get the same requests: the same arrival times, and the same costs relative to the mean. What
// is left of the difference is the model's error and the machine's noise, not the luck of a short run.
// The simulator's parameters come from the service's configuration and from runs of their own, never from
// the latencies that are compared.
package fidelity

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"tailor/bench/loadgen"
	"tailor/bench/rig"
)

// Plan says what to compare.
type Plan struct {
	Tailor  string    // the path of the tailor program
	CPUs    []int     // the sizes of the service
	Loads   []float64 // shares of its capacity
	Length  time.Duration
	Repeats int
	Seed    uint64
	Report  func(Run) // called after each run
}

func (p Plan) check() error {
	outside := func(load float64) bool { return !(load > 0 && load < 1) }
	switch {
	case len(p.CPUs) == 0 || slices.Min(p.CPUs) < 1:
		return errors.New("the service needs at least 1 CPU")
	case len(p.Loads) == 0 || slices.ContainsFunc(p.Loads, outside):
		return errors.New("a load is a share of the capacity, above 0 and below 1")
	case p.Repeats < 1 || p.Length < 100*time.Millisecond:
		return errors.New("each load needs at least 1 repeat of at least 100ms")
	}
	return nil
}

// Latency is a run's percentiles.
type Latency struct {
	P50 loadgen.Micros `json:"p50_us"`
	P99 loadgen.Micros `json:"p99_us"`
}

// Run is one load, sent once to each side.
type Run struct {
	CPUs      int     `json:"cpus"`
	Load      float64 `json:"load"`
	Requests  int     `json:"requests"`
	Model     Model   `json:"model"`
	Real      Latency `json:"real"`
	Simulated Latency `json:"simulated"`
	// Cost is the CPU time that a real request of average size took, to set beside the model's.
	Cost loadgen.Micros `json:"cost_us"`
	// Stolen is the share of the service's CPUs that a hypervisor kept.
	Stolen float64 `json:"stolen"`
}

// Row holds the means over the repeats of one load.
type Row struct {
	CPUs      int     `json:"cpus"`
	Load      float64 `json:"load"`
	Real      Latency `json:"real"`
	Simulated Latency `json:"simulated"`
	// The errors are the simulated percentile over the real one, less 1.
	P50Error rig.Estimate `json:"p50_error"`
	P99Error rig.Estimate `json:"p99_error"`
	Stolen   float64      `json:"stolen"`
}

// Compare returns a row for each size and load.
func Compare(ctx context.Context, plan Plan) (rows []Row, err error) {
	if err := plan.check(); err != nil {
		return nil, err
	}
	r, err := rig.Open(plan.Tailor)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, r.Close()) }()
	if arena, _ := rig.Divide(r.CPUs, 0); slices.Max(plan.CPUs) > len(arena) {
		return nil, fmt.Errorf("the service can have at most %d CPUs here", len(arena))
	}
	for _, cpus := range plan.CPUs {
		runs, err := plan.sweep(ctx, r, cpus)
		if err != nil {
			return nil, err
		}
		for _, repeats := range runs {
			rows = append(rows, summarise(repeats))
		}
	}
	return rows, nil
}

// sweep returns the repeats of each load. Every repeat is calibrated anew, since a virtual machine's
// speed drifts.
func (p Plan) sweep(ctx context.Context, r *rig.Rig, cpus int) ([][]Run, error) {
	s, err := startService(ctx, r, cpus, p.Seed)
	if err != nil {
		return nil, err
	}
	defer s.server.Stop()
	runs := make([][]Run, len(p.Loads))
	for range p.Repeats {
		model, err := s.calibrate(ctx, p.Length)
		if err != nil {
			return nil, err
		}
		for i, load := range p.Loads {
			got, err := s.send(ctx, load*model.capacity(), p.Length)
			if err != nil {
				return nil, err
			}
			run := Run{CPUs: cpus, Load: load, Requests: len(got.arrivals), Model: model, Real: got.Latency, Cost: got.cost, Stolen: got.stolen}
			if run.Simulated, err = model.simulate(got.arrivals); err != nil {
				return nil, err
			}
			p.Report(run)
			runs[i] = append(runs[i], run)
		}
	}
	return runs, nil
}

func summarise(runs []Run) Row {
	row, n := Row{CPUs: runs[0].CPUs, Load: runs[0].Load}, loadgen.Micros(len(runs))
	var p50, p99 []float64
	for _, run := range runs {
		row.Real = Latency{row.Real.P50 + run.Real.P50/n, row.Real.P99 + run.Real.P99/n}
		row.Simulated = Latency{row.Simulated.P50 + run.Simulated.P50/n, row.Simulated.P99 + run.Simulated.P99/n}
		row.Stolen += run.Stolen / float64(n)
		p50 = append(p50, float64(run.Simulated.P50/run.Real.P50-1))
		p99 = append(p99, float64(run.Simulated.P99/run.Real.P99-1))
	}
	row.P50Error, row.P99Error = rig.Estimated(p50), rig.Estimated(p99)
	return row
}
