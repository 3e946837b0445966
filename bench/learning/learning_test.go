package learning

import (
	"testing"
	"time"

	"tailor/policy/dqn"
)

func TestLearningRecoversFromSurgesAndLetsGoAfterThem(t *testing.T) {
	m, err := dqn.Load("")
	if err != nil {
		t.Fatal(err)
	}
	story := Stories[0]
	story.From, story.Until = time.Minute, 70*time.Minute
	story.Ends = []time.Duration{story.From, 50 * time.Minute, story.Until, 150 * time.Minute, 3 * time.Hour}
	rows, err := story.Compare(t.Context(), m, 1)
	if err != nil {
		t.Fatal(err)
	}
	if r := rows[2]; !r.Changed || 1-r.Learning.QoS > (1-r.Frozen.QoS)/2 {
		t.Errorf("late in the surges: %+v", r)
	}
	if r := rows[4]; r.Changed || r.Learning.Batch < 0.9*r.Frozen.Batch {
		t.Errorf("well after them: %+v", r)
	}
}
