package sim

import (
	"testing"
	"time"

	"tailor/agent/control"
	"tailor/bench/scenario"
	"tailor/policy"
)

// The reward rests on the outlook, so it has to predict what the request-level simulation then does.
func TestOutlookPredictsMissedWindows(t *testing.T) {
	bands := []struct{ below, predicted, missed, runs float64 }{{below: 0.001}, {below: 0.02}, {below: 0.3}, {below: 1.1}}
	for seed := range uint64(400) {
		s := scenario.Random(scenario.Ordinary, seed, 2, 40*time.Second)
		service := &s.Services[0]
		if service.Load.Peak > 1500 {
			continue
		}
		s.Host.StealFor, service.Work.StallShare, service.Work.Drift, service.Load.Shape = 0, 0, 0, scenario.Steady
		share := policy.Share{Cores: int(service.PeakDemand()*(1.1+float64(seed%5)/5)) + 1, Ways: s.Host.Ways / 2}
		sim, err := Start(s, seed, fixed([]policy.Share{share})(), control.Options{})
		for err == nil && !sim.Done() {
			err = sim.Step()
		}
		if err != nil {
			t.Fatal(err)
		}
		risk, band := sim.Outlook(0).Risk, 0
		for risk >= bands[band].below {
			band++
		}
		bands[band].predicted += risk
		bands[band].missed += 1 - sim.Finish().QoS
		bands[band].runs++
	}
	for _, band := range bands {
		predicted, missed := band.predicted/band.runs, band.missed/band.runs
		t.Logf("%3.0f runs: predicted %.4f, missed %.4f", band.runs, predicted, missed)
		if !(missed < 2.5*predicted+0.003 && missed > predicted/2.5-0.003) {
			t.Errorf("where the risk is below %g it averages %.4f, but %.4f of the windows missed", band.below, predicted, missed)
		}
	}
}
