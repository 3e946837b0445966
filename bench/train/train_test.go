package train

import (
	"context"
	"slices"
	"testing"

	"tailor/bench/scenario"
	"tailor/policy/model"
)

// brief trains on one tiny scenario besides the random ones, with little to fill first.
func brief(ctx context.Context, t *testing.T, options Options) *model.Model {
	t.Helper()
	sphinx, err := scenario.Open("sphinx")
	if err != nil {
		t.Fatal(err)
	}
	options.Scenarios = append(options.Scenarios, sphinx)
	trainer, err := newTrainer(options)
	if err != nil {
		t.Fatal(err)
	}
	for trainer.round < options.Rounds && ctx.Err() == nil {
		if _, err := trainer.playAndLearn(ctx, fillRounds); err != nil {
			t.Fatal(err)
		}
	}
	m, err := trainer.model()
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func TestASeedDecidesTheModelAndTrainingCanBeResumed(t *testing.T) {
	first := brief(t.Context(), t, Options{Seed: 1, Rounds: 2})
	if again := brief(t.Context(), t, Options{Seed: 1, Rounds: 2}); !slices.Equal(first.Float.Params, again.Float.Params) {
		t.Error("one seed gave two models")
	}
	kept := brief(t.Context(), t, Options{Seed: 1, Rounds: 2, Start: first, Resume: true})
	if !slices.Equal(first.Float.Params, kept.Float.Params) {
		t.Error("resuming a finished training changed the model")
	}
	longer := brief(t.Context(), t, Options{Seed: 1, Rounds: 4, Start: first, Resume: true})
	if longer.Provenance["rounds_done"] != "4" || slices.Equal(first.Float.Params, longer.Float.Params) {
		t.Errorf("resuming learned nothing: %v", longer.Provenance)
	}
}
