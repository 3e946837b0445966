package learning

import (
	"time"

	"tailor/bench/scenario"
)

// Story is the service of img-dnn over hours or days. For a time it may have another character, of a kind
// that the embedded model was never trained on.
type Story struct {
	Name, About string
	// Ends are those of the stretches that are reported apart. From and Until are among them.
	Ends        []time.Duration
	From, Until time.Duration

	surgeEvery time.Duration
	change     func(*scenario.Service)
}

const day = 24 * time.Hour

var afternoon = []time.Duration{time.Hour, 2 * time.Hour, 4 * time.Hour, 5 * time.Hour, 7 * time.Hour}

// Stories lists them all.
var Stories = []Story{
	{
		Name: "surges", About: "for three hours, a surge of 300 ms to twice the peak every 17 s",
		Ends: afternoon, From: time.Hour, Until: 4 * time.Hour, surgeEvery: 17 * time.Second,
	},
	{
		Name: "rare-surges", About: "the same, every 47 s",
		Ends: afternoon, From: time.Hour, Until: 4 * time.Hour, surgeEvery: 47 * time.Second,
	},
	{
		Name: "pauses", About: "for three hours, every change of its CPUs stops the service for as long as its target",
		Ends: afternoon, From: time.Hour, Until: 4 * time.Hour,
		change: func(s *scenario.Service) { s.Sensitivity.Migration = s.SLO.Latency },
	},
	{Name: "week", About: "a load that rises and falls each day, and no change", Ends: []time.Duration{day, 7 * day}},
}

func (s Story) changedAt(at time.Duration) bool { return at >= s.From && at < s.Until }

// build returns the host, and its service as it is while changed.
func (s Story) build() (*scenario.Scenario, *scenario.Service, error) {
	host, err := scenario.Open("img-dnn")
	if err != nil {
		return nil, nil, err
	}
	host.Duration = s.Ends[len(s.Ends)-1]
	load := &host.Services[0].Load
	if host.Duration >= day {
		load.Shape, load.Period = scenario.Sine, day
	}
	if s.surgeEvery > 0 {
		const calm, surge = 400, 300 * time.Millisecond
		load.Peak *= 2
		var trace scenario.Trace
		for at := s.From; at+surge < s.Until; at += s.surgeEvery {
			trace = append(trace, scenario.Segment{Rate: calm, End: at}, scenario.Segment{Rate: load.Peak, End: at + surge})
		}
		host.Follow(append(trace, scenario.Segment{Rate: calm, End: host.Duration}))
	}
	changed := host.Services[0]
	if s.change != nil {
		s.change(&changed)
	}
	return host, &changed, nil
}
