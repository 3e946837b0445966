package replicate

import (
	"slices"
	"testing"
	"time"

	"tailor/bench/scenario"
)

func TestTrainingIsRepeatable(t *testing.T) {
	for _, e := range Experiments {
		if !slices.Contains(scenario.Builtin(), e.Scenario) {
			t.Fatalf("there is no scenario %s", e.Scenario)
		}
	}
	e := Experiments[0]
	s, err := scenario.Open(e.Scenario)
	if err != nil {
		t.Fatal(err)
	}
	s.Duration, e.preset.WarmUp, e.preset.Learner.BatchSize = time.Minute, 10, 4
	cores := func(seed uint64) float64 {
		run, err := e.train(t.Context(), s, seed, 40*time.Second)
		if err != nil {
			t.Fatal(err)
		}
		return run.Summarize(0, 60).Cores
	}
	if first, again, other := cores(1), cores(1), cores(2); first != again || first == other {
		t.Errorf("seed 1 holds %g cores, then %g; seed 2 holds %g", first, again, other)
	}
}
