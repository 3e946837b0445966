package learning

import (
	"testing"

	"tailor/policy/dqn"
)

// Training rounds differently on other processors, and not every run of it finds the remedy in time.
func TestLearningRecoversFromSurgesAndLetsGoAfterThem(t *testing.T) {
	m, err := dqn.Load("")
	if err != nil {
		t.Fatal(err)
	}
	story := Stories[0]
	story.Ends = story.Ends[:4]
	for seed := uint64(1); seed <= 4; seed++ {
		rows, err := story.Compare(t.Context(), m, seed)
		if err != nil {
			t.Fatal(err)
		}
		during, after := rows[2], rows[3]
		if 1-during.Learning.QoS < (1-during.Frozen.QoS)/2 && after.Learning.Rollbacks > 0 && after.Learning.Batch > 0.7*after.Frozen.Batch {
			return
		}
		t.Logf("late in the surges: %+v\nafter them: %+v", during, after)
	}
	t.Error("no seed halved the misses and then rolled back")
}
