package rules

import (
	"slices"
	"testing"
	"time"

	"tailor/policy"
)

// bench runs a rule on a host of 20 CPUs and 10 ways whose services behave as the test dictates.
type bench struct {
	*testing.T
	rule policy.Policy
	obs  policy.Observation
	next policy.Allocation
}

func newBench(t *testing.T, settings Settings, services int) *bench {
	b := &bench{T: t, rule: settings.New(1), obs: policy.Observation{Cores: 20, Ways: 10}, next: policy.Allocation{BatchIdle: true}}
	for range services {
		most := policy.Share{Cores: 20, Ways: 9}
		b.obs.Services = append(b.obs.Services, policy.Service{
			Target: policy.Target{Percentile: 99, Latency: time.Millisecond},
			Min:    policy.Share{Cores: 1, Ways: 1}, Max: most, Share: most,
		})
		b.next.Services = append(b.next.Services, most)
	}
	return b
}

// run takes steps in which each service has the given slack.
func (b *bench) run(steps int, slacks ...float64) *bench {
	b.obs.Elapsed = b.rule.Interval()
	for i, slack := range slacks {
		b.obs.Services[i].Latency.Reset()
		b.obs.Services[i].Latency.Add(time.Duration((1 - slack) * float64(time.Millisecond)))
	}
	for range steps {
		b.rule.Decide(&b.obs, &b.next)
		for i := range b.obs.Services {
			b.next.Services[i] = b.obs.Services[i].Clamp(b.next.Services[i])
			b.obs.Services[i].Share = b.next.Services[i]
		}
	}
	return b
}

// expect takes the cores and ways of each service in turn.
func (b *bench) expect(why string, want ...int) {
	b.Helper()
	var got []int
	for _, share := range b.next.Services {
		got = append(got, share.Cores, share.Ways)
	}
	if !slices.Equal(got, want) {
		b.Fatalf("%s: cores and ways are %v, want %v", why, got, want)
	}
}

func TestFixed(t *testing.T) {
	newBench(t, Fixed{Shares: []policy.Share{{Cores: 7, Ways: 5}}}, 2).run(1).expect("given or nothing", 7, 5, 1, 1)
	if next := newBench(t, None, 1).run(1).next; next.BatchIdle || !next.Overlap {
		t.Errorf("none gave %+v", next)
	}
	if next := newBench(t, Idle, 1).run(1).next; !next.BatchIdle || !next.Overlap {
		t.Errorf("idle gave %+v", next)
	}
}

func TestBuffer(t *testing.T) {
	b := newBench(t, Buffer, 1)
	service := &b.obs.Services[0]
	service.CPU = 2.5
	b.run(1).expect("use and two spare", 5, 5)
	service.CPU = 11.5
	b.run(1).expect("a tenth of the rise", 6, 5)
	b.run(50).expect("all of it", 14, 5)
	service.Measurement = policy.Measurement{Stale: true}
	b.run(50).expect("stale", 14, 5)
}

func TestKoordinator(t *testing.T) {
	b := newBench(t, Koordinator, 1)
	b.obs.OtherCPU, b.obs.Services[0].CPU = 1, 3.5
	b.run(1).expect("batch has 13 − 4.5 CPUs, rounded up, and 3 ways", 11, 7)
	b.obs.Services[0].CPU = 15
	b.run(1).expect("shrinks at once, but not below two", 18, 7)
	b.obs.Services[0].CPU = 0
	b.run(2, -5).expect("grows by two a round, whatever the latency", 14, 7)
	if !b.next.Overlap {
		t.Error("the service is confined")
	}

	b = newBench(t, Koordinator, 1)
	b.obs.Cores, b.obs.Services[0].CPU, b.obs.Services[0].Min.Cores = 2, 2, 0
	b.run(1).expect("one of two CPUs", 1, 7)
}

func TestHeracles(t *testing.T) {
	b := newBench(t, Heracles, 1)
	b.obs.Bandwidth = 0.5
	b.run(1, 0.5).expect("batch starts on a core and a tenth of the cache", 19, 9)
	b.run(1).expect("tries a way", 19, 8)
	b.obs.Bandwidth = 0.4
	b.run(1).expect("which helped, so another", 19, 7)
	b.run(1).expect("which did not, so a core instead", 18, 8)
	b.run(4).expect("and more cores", 14, 8)
	b.obs.Bandwidth = 0.95
	b.run(1).expect("too much bandwidth", 15, 8)
	b.obs.Bandwidth = 0.4
	b.run(7, 0.08).expect("little slack stops growth", 15, 8)
	b.run(7, 0.03).expect("less cuts batch to two cores", 18, 8)
	b.run(7, -0.1).expect("a miss turns it off", 20, 9)
	b.run(149, 0.5).expect("for five minutes", 20, 9)
	b.run(1).expect("and no longer", 19, 9)

	b.obs.Services[0].CPU = 18
	b.run(40).expect("90% load turns it off", 20, 9)
	b.obs.Services[0].CPU = 16.5
	b.run(40).expect("82% leaves it off", 20, 9)

	newBench(t, Heracles, 1).run(5, 0.5).expect("turns, where bandwidth is not measured", 17, 7)
}

func startParties(t *testing.T, services int) *bench {
	b := newBench(t, Parties, services).run(1)
	for i := range services {
		b.rule.(*parties).services[i].resource = cores
	}
	return b
}

func TestPartiesAlone(t *testing.T) {
	b := startParties(t, 1)
	b.run(20, 0.1).expect("between the thresholds", 20, 9)
	b.run(2, 0.5).expect("the mean is still low", 20, 9)
	b.run(1).expect("both slacks are high", 19, 9)
	b.run(5).expect("one trial at a time", 19, 9)
	b.run(1).expect("the same resource after a success", 18, 9)
	b.run(2).run(3, 0).expect("three bad ticks undo it", 19, 9)
	b.run(99, 0.5).expect("barred for 10 s", 19, 9)
	b.run(1).expect("then the next resource", 19, 8)
	b.run(5).run(1, -9).expect("grows from the free pool", 19, 9)
	b.run(6).expect("no faster: keeps the way and tries a core", 20, 9)
}

func TestPartiesTakesFromTheRichest(t *testing.T) {
	b := startParties(t, 3)
	b.expect("an even start", 7, 4, 7, 3, 6, 3)
	b.run(1, 0.1, 0.6, -0.5).expect("the pool is empty", 7, 4, 6, 3, 7, 3)
	b.run(6, 0.1, 0.6, -0.2).expect("faster, so cores again", 7, 4, 5, 3, 8, 3)
}

func TestSweepsHoldThePublishedSettingsAndDoNotAllocate(t *testing.T) {
	for _, published := range []Settings{Parties, Heracles, Koordinator, Buffer} {
		if !slices.Contains(published.Sweep(), published) {
			t.Errorf("%+v is not in its sweep", published)
		}
		b := newBench(t, published, 2)
		if n := testing.AllocsPerRun(3, func() { b.run(20, 0.5, 0.5).run(20, -1, 0.5) }); n != 0 {
			t.Errorf("%T makes %g allocations", published, n)
		}
	}
}
