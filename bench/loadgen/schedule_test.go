package loadgen

import (
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestScheduleSurvivesItsText(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rate := rapid.Float64Range(0, maxRate)
		want := Schedule(rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Phase {
			return Phase{rate.Draw(t, "from"), rate.Draw(t, "to"), time.Duration(rapid.Int64Range(1, int64(maxLength)).Draw(t, "length"))}
		}), 1, 5).Draw(t, "phases"))
		if got, err := ParseSchedule(want.String()); err != nil || !slices.Equal(got, want) {
			t.Fatalf("%q read back as %v, %v", want, got, err)
		}
	})
}

func TestBadSchedules(t *testing.T) {
	for _, text := range []string{"", "100", "100:5", "100:0s", "100:-1s", "-5:1s", "1-2-3:1s", "NaN:1s", "Inf:1s", "1e7:1s", "100:1s,"} {
		if schedule, err := ParseSchedule(text); err == nil {
			t.Errorf("%q was read as %v", text, schedule)
		}
	}
}

func TestArrivalsArePoissonAndFollowTheSchedule(t *testing.T) {
	schedule := Schedule{Steady(10000, 2*time.Second), Steady(0, time.Second), {0, 20000, 2 * time.Second}}
	arrivals := slices.Collect(schedule.Arrivals(1))
	if !slices.IsSorted(arrivals) || !slices.Equal(arrivals, slices.Collect(schedule.Arrivals(1))) {
		t.Fatal("the arrivals of a seed must be in order and repeatable")
	}
	if slices.Equal(arrivals, slices.Collect(schedule.Arrivals(2))) {
		t.Error("two seeds gave the same arrivals")
	}
	var perSecond [5]float64
	var longGaps float64
	for i, at := range arrivals {
		perSecond[at/time.Second]++
		if i > 0 && at < 2*time.Second && at-arrivals[i-1] > 100*time.Microsecond {
			longGaps++
		}
	}
	for second, want := range []float64{10000, 10000, 0, 5000, 15000} {
		if math.Abs(perSecond[second]-want) > 4*math.Sqrt(want) {
			t.Errorf("second %d has %v arrivals, want about %v", second, perSecond[second], want)
		}
	}
	if share := longGaps / (perSecond[0] + perSecond[1]); math.Abs(share-1/math.E) > 0.015 {
		t.Errorf("%.3f of the gaps exceed their mean, want 1/e", share)
	}
}
