package dqn

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"tailor/policy"
	"tailor/policy/learner"
)

func embeddedPolicy(t testing.TB) *Policy {
	t.Helper()
	m, err := Load("")
	if err != nil {
		t.Fatal(err)
	}
	return New(m)
}

func oneService(cpus int, exclusive bool, share policy.Share) *policy.Observation {
	service := policy.Service{
		Target: policy.Target{Percentile: 99, Latency: 10 * time.Millisecond}, Exclusive: exclusive,
		Max: policy.Share{Cores: cpus}, Share: share,
	}
	if exclusive {
		service.Min.Cores = 1
	}
	return &policy.Observation{Elapsed: Interval, Cores: cpus, Threads: 1, IdleClass: true, Services: []policy.Service{service}}
}

// serve fills in an interval of requests that cost 1 ms each.
func serve(obs *policy.Observation, requests int, latency time.Duration) {
	m := &obs.Services[0].Measurement
	*m = policy.Measurement{CPU: float64(requests) * time.Millisecond.Seconds() / Interval.Seconds()}
	for range requests {
		m.Latency.Add(latency)
	}
}

func step(p *Policy, obs *policy.Observation, next *policy.Allocation) {
	next.Services = append(next.Services[:0], obs.Services[0].Share)
	p.Decide(obs, next)
	obs.Services[0].Share = next.Services[0]
}

func TestNamesAreDistinct(t *testing.T) {
	names := Names()
	all := slices.Sorted(slices.Values(append(names.Features, names.Actions...)))
	if len(slices.Compact(slices.Clone(all))) != len(all) {
		t.Errorf("a name is used twice: %v", all)
	}
}

func TestAnyMeasurementGivesBoundedFeaturesAndALegalShare(t *testing.T) {
	network := embeddedPolicy(t).Network
	rapid.Check(t, func(t *rapid.T) {
		p, next := &Policy{Network: network}, new(policy.Allocation)
		obs := oneService(rapid.IntRange(1, 512).Draw(t, "cpus"), rapid.Bool().Draw(t, "exclusive"), policy.Share{Cores: 1})
		obs.Threads, obs.Ways = rapid.IntRange(1, 2).Draw(t, "threads"), 12
		service := &obs.Services[0]
		service.Max.Ways = 11
		for range 30 {
			obs.Elapsed = time.Duration(rapid.Int64Range(0, int64(time.Minute)).Draw(t, "elapsed"))
			serve(obs, rapid.IntRange(0, 50).Draw(t, "requests"), time.Duration(rapid.Int64Min(0).Draw(t, "latency")))
			service.CPU, service.Wait = rapid.Float64Range(0, 512).Draw(t, "cpu"), rapid.Float64Range(0, 1e5).Draw(t, "wait")
			service.InFlight = rapid.IntRange(0, 1e6).Draw(t, "in flight")
			service.Overdue = rapid.IntRange(0, service.InFlight).Draw(t, "overdue")
			step(p, obs, next)
			if service.Clamp(service.Share) != service.Share {
				t.Fatalf("%+v is outside %+v to %+v", service.Share, service.Min, service.Max)
			}
			for i, value := range p.state.values {
				if !(math.Abs(float64(value)) <= 4) {
					t.Fatalf("%s is %g", Names().Features[i], value)
				}
			}
		}
	})
}

// eager always prefers one action.
type eager int

func (e eager) QValues(q, _ []float32) {
	clear(q)
	q[e] = 1
}

func TestNoNetworkCanTakeFromBatchUntilASharedServiceIsInDanger(t *testing.T) {
	p, obs, next := &Policy{Network: eager(1)}, oneService(8, false, policy.Share{}), new(policy.Allocation)
	for range 100 {
		serve(obs, 300, 8*time.Millisecond)
		step(p, obs, next)
	}
	if got := obs.Services[0].Share; got != (policy.Share{}) {
		t.Fatalf("it took %+v", got)
	}
	serve(obs, 300, 11*time.Millisecond)
	for i, want := range []int{0, 0, 0, 1} { // at first this could be a stall
		if step(p, obs, next); obs.Services[0].Share.Cores != want {
			t.Fatalf("after %d late intervals it has %+v", i+1, obs.Services[0].Share)
		}
	}
}

func TestNoNetworkCanKeepCoresForASharedServiceThatIsAtEase(t *testing.T) {
	for latency, want := range map[time.Duration]int{4 * time.Millisecond: 0, 6 * time.Millisecond: 5} {
		p, obs, next := &Policy{Network: eager(hold)}, oneService(8, false, policy.Share{Cores: 5}), new(policy.Allocation)
		for range 30 {
			serve(obs, 300, latency)
			step(p, obs, next)
		}
		if got := obs.Services[0].Share.Cores; got != want {
			t.Errorf("at %v against 10 ms it has %d cores, want %d", latency, got, want)
		}
	}
}

func TestASharedServiceThatNeedsEveryCPUReservesNone(t *testing.T) {
	for requests, want := range map[int]int{50: 1, 120: 0} {
		p, obs, next := &Policy{Network: eager(1)}, oneService(2, false, policy.Share{Cores: 1}), new(policy.Allocation)
		obs.Services[0].Max.Cores = 1
		for range 50 {
			serve(obs, requests, 11*time.Millisecond)
			step(p, obs, next)
		}
		if got := obs.Services[0].Share.Cores; got != want {
			t.Errorf("using %g CPUs of 2 it has %d, want %d", obs.Services[0].CPU, got, want)
		}
	}
}

func TestAfterALossWaysAreGivenBackSlowly(t *testing.T) {
	for drops, want := range map[uint64]int{0: 0, 50: 8} {
		p, obs, next := &Policy{Network: eager(hold)}, oneService(8, true, policy.Share{Cores: 8, Ways: 10}), new(policy.Allocation)
		service := &obs.Services[0]
		obs.Ways, service.Max.Ways, service.Target = 12, 11, policy.Target{MaxLoss: 1e-4}
		service.Measurement = policy.Measurement{Packets: 1000, Drops: drops}
		for i := range 1000 {
			if step(p, obs, next); i == 30 {
				service.Drops, p.Network = 0, eager(slices.IndexFunc(actions[:], func(a action) bool { return a.name == "ways-1" }))
			}
		}
		if service.Share.Ways != want {
			t.Errorf("100 s after losing %d packets in 1,000 it has %d ways, want %d", drops, service.Share.Ways, want)
		}
	}
}

func TestNoNetworkCanLeaveAnOverloadedServiceConfined(t *testing.T) {
	p, obs, next := &Policy{Network: eager(hold)}, oneService(8, true, policy.Share{Cores: 2}), new(policy.Allocation)
	for range 30 {
		serve(obs, 350, 50*time.Millisecond)
		step(p, obs, next)
	}
	if got := obs.Services[0].Share.Cores; got != 4 {
		t.Fatalf("%d cores for a demand of 3.5", got)
	}
}

func TestNoNetworkCanShrinkAConfinedServiceBelowItsDemand(t *testing.T) {
	shrink := slices.IndexFunc(actions[:], action.shrinks)
	p, obs, next := &Policy{Network: eager(shrink)}, oneService(8, true, policy.Share{Cores: 8}), new(policy.Allocation)
	for range 200 {
		serve(obs, 350, 2*time.Millisecond)
		step(p, obs, next)
	}
	if got := obs.Services[0].Share.Cores; got != 4 {
		t.Fatalf("%d cores for a demand of 3.5", got)
	}
}

func TestTransitionsSumDiscountedRewards(t *testing.T) {
	var learned []learner.Transition
	study := Study{Random: rand.New(rand.NewPCG(1, 0)), Learn: func(done learner.Transition) {
		done.State, done.Next = slices.Clone(done.State), slices.Clone(done.Next)
		learned = append(learned, done)
	}}
	var path trail
	for i := range 20 {
		study.step(&path, []float32{float32(i)}, make([]float32, len(actions)), float64(i), learner.AllActions, learner.AllActions)
	}
	if len(learned) != 20-lookahead {
		t.Fatalf("%d transitions from 20 steps", len(learned))
	}
	for i, got := range learned {
		want := 0.0
		for k := range lookahead {
			want += (1 - discount) * math.Pow(discount, float64(k)) * float64(i+1+k)
		}
		if got.State[0] != float32(i) || got.Next[0] != float32(i+lookahead) ||
			math.Abs(float64(got.Reward)-want) > 1e-5 || math.Abs(float64(got.Discount)-math.Pow(discount, lookahead)) > 1e-6 {
			t.Errorf("transition %d is %+v, want reward %g", i, got, want)
		}
	}
}

func TestDecidingDoesNotAllocate(t *testing.T) {
	p, obs, next := embeddedPolicy(t), oneService(8, true, policy.Share{Cores: 8}), new(policy.Allocation)
	serve(obs, 300, 2*time.Millisecond)
	if n := testing.AllocsPerRun(100, func() { step(p, obs, next) }); n != 0 {
		t.Errorf("%g allocations", n)
	}
}

func BenchmarkDecide(b *testing.B) {
	p, obs, next := embeddedPolicy(b), oneService(8, true, policy.Share{Cores: 8}), new(policy.Allocation)
	serve(obs, 300, 2*time.Millisecond)
	for b.Loop() {
		step(p, obs, next)
	}
}

func TestARealServiceIsExploredOnlyWithSlackAndBySingleSteps(t *testing.T) {
	for latency, explored := range map[time.Duration]bool{2 * time.Millisecond: true, 9 * time.Millisecond: false} {
		p, obs, next := &Policy{Network: eager(hold)}, oneService(64, true, policy.Share{}), new(policy.Allocation)
		p.Study = &Study{
			Random: rand.New(rand.NewPCG(1, 0)), Curiosity: 1, Learn: func(learner.Transition) {}, Account: func(float64, policy.Verdict) {},
		}
		moved := false
		for range 300 {
			obs.Services[0].Share.Cores = 32
			serve(obs, 300, latency)
			step(p, obs, next)
			change := obs.Services[0].Share.Cores - 32
			if moved = moved || change != 0; change*change > 1 {
				t.Fatalf("it tried %+d cores", change)
			}
		}
		if moved != explored {
			t.Errorf("at %v against 10 ms: explored: %v", latency, moved)
		}
	}
}

func TestAServiceKeepsItsHistoryWhenOthersComeAndGo(t *testing.T) {
	before, obs, next := embeddedPolicy(t), oneService(8, true, policy.Share{Cores: 8}), new(policy.Allocation)
	serve(obs, 300, 2*time.Millisecond)
	for range 9 {
		step(before, obs, next)
	}
	obs.Services = append(obs.Services, obs.Services[0])
	obs.Services[0].Name, next.Services = "new", make([]policy.Share, 2)
	after := embeddedPolicy(t)
	after.Inherit(before)
	if after.Decide(obs, next); after.seats[0].age != Interval || after.seats[1].age != 10*Interval {
		t.Errorf("the new service is %v old, and the old one %v", after.seats[0].age, after.seats[1].age)
	}
}
