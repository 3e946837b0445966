package fidelity

import (
	"math"
	"testing"
	"time"

	"tailor/bench/loadgen"
	"tailor/bench/sim"
	"tailor/internal/testenv"
)

func TestSimulatorMeetsTheGivenRequests(t *testing.T) {
	together := func(n int, rank float64) (arrivals []sim.Arrival) {
		for range n {
			arrivals = append(arrivals, sim.Arrival{Due: time.Second, Rank: rank})
		}
		return arrivals
	}
	// With sigma 0.25 the median cost is 0.969 of the mean, and one sigma above it 1.244.
	const median, oneSigma = 0.5, 0.8413
	for _, c := range []struct {
		model    Model
		arrivals []sim.Arrival
		p99      loadgen.Micros
	}{
		{Model{CPUs: 1, Cost: 1000}, together(1, oneSigma), 1244},
		{Model{CPUs: 1, Cost: 1000, Cold: 0.5, Delay: 200}, together(1, median), 1.5*969 + 200},
		{Model{CPUs: 1, Cost: 1000, Generator: 100}, together(10, median), 10*969 + 9*100},
		{Model{CPUs: 2, Cost: 1000}, together(10, median), 5 * 969},
	} {
		got, err := c.model.simulate(c.arrivals)
		if err != nil || math.Abs(float64(got.P99/c.p99-1)) > 1.0/32 {
			t.Errorf("%+v with %d requests: p99 %v, %v; want %v", c.model, len(c.arrivals), got.P99, err, c.p99)
		}
	}
}

func TestRealAndSimulatedRunsAreCompared(t *testing.T) {
	testenv.Scratch(t)
	var runs []Run
	rows, err := Compare(t.Context(), Plan{
		Tailor: testenv.Build(t, "tailor/cmd/tailor"), CPUs: []int{1}, Loads: []float64{0.5}, Length: 500 * time.Millisecond, Repeats: 1, Seed: 1,
		Report: func(run Run) { runs = append(runs, run) },
	})
	if err != nil || len(rows) != 1 || len(runs) != 1 {
		t.Fatalf("%d rows of %d runs: %v", len(rows), len(runs), err)
	}
	run := runs[0]
	if run.Model.Cost <= 0 || run.Real.P99 < run.Cost/2 || run.Simulated.P99 < run.Model.Cost/2 {
		t.Errorf("requests were answered in less than their CPU time: %+v", run)
	}
	if want := float64(run.Simulated.P99/run.Real.P99 - 1); rows[0].P99Error.Mean != want {
		t.Errorf("%+v does not follow from %+v", rows[0], run)
	}
}
