package adapt

import (
	"math/rand/v2"
	"sync/atomic"
	"time"

	"tailor/policy"
	"tailor/policy/dqn"
	"tailor/policy/learner"
)

const (
	// notes bounds the transitions on their way to the coach. Any more are dropped.
	notes = 128
	// holdBack is how long a transition waits, in case it turns out to have been disturbed.
	holdBack = policy.DisturbanceDelay + 5*dqn.Interval
)

// orders say what the control step is to do. They are never changed, only replaced.
type orders struct {
	network   dqn.Network
	curiosity float64
}

// note is a transition with its own memory.
type note struct {
	learner.Transition
	taken time.Duration
}

// score is how the services did, all together, for a time under one set of orders.
type score struct {
	orders    *orders
	elapsed   time.Duration
	withheld  float64 // from batch, summed over services and intervals
	intervals float64 // in that sum
	policy.Verdict
}

func (s *score) add(other score) {
	s.elapsed, s.withheld, s.intervals = s.elapsed+other.elapsed, s.withheld+other.withheld, s.intervals+other.intervals
	s.Add(other.Verdict)
}

// desk is where the control step meets the coach. The step never waits there, and does not allocate.
type desk struct {
	orders         atomic.Pointer[orders]
	blank, written chan *note
	scores         chan score

	// The rest belongs to the control step.
	random    *rand.Rand
	now       time.Duration
	held      []*note // oldest first
	score     score
	disturbed bool // during the score
}

func (d *desk) open(features int, seed uint64) {
	d.blank, d.written, d.scores = make(chan *note, notes), make(chan *note, notes), make(chan score, 16)
	d.random, d.held = rand.New(rand.NewPCG(seed, 1)), make([]*note, 0, notes)
	for range notes {
		d.blank <- &note{Transition: learner.Transition{State: make([]float32, features), Next: make([]float32, features)}}
	}
}

func (d *desk) write(t learner.Transition) {
	select {
	case n := <-d.blank:
		t.State, t.Next = append(n.State[:0], t.State...), append(n.Next[:0], t.Next...)
		*n = note{t, d.now}
		d.held = append(d.held, n)
	default:
	}
}

func (d *desk) account(withheld float64, window policy.Verdict) {
	d.score.add(score{withheld: withheld, intervals: 1, Verdict: window})
}

// handOver passes on what has been held back for long enough, after an interval.
func (d *desk) handOver(obs *policy.Observation) {
	passed := 0
	for _, n := range d.held {
		to := d.written
		if obs.Disturbed {
			to = d.blank
		} else if d.now-n.taken < holdBack {
			break
		}
		to <- n
		passed++
	}
	d.held = d.held[:copy(d.held, d.held[passed:])]

	d.disturbed = d.disturbed || obs.Disturbed
	if d.score.elapsed += obs.Elapsed; d.score.elapsed < policy.QoSWindow {
		return
	}
	if !d.disturbed && len(d.scores) < cap(d.scores) {
		d.scores <- d.score
	}
	d.score, d.disturbed = score{orders: d.orders.Load()}, false
}

// pupil is the default policy under a coach's orders.
type pupil struct {
	*dqn.Policy
	desk *desk
}

// Policy returns a fresh policy that the coach learns from and directs. The one before must not be used again.
func (c *Coach) Policy() policy.Policy {
	study := &dqn.Study{Random: c.desk.random, Learn: c.desk.write, Account: c.desk.account}
	c.desk.score = score{orders: c.desk.orders.Load()}
	return pupil{&dqn.Policy{Study: study}, &c.desk}
}

// Decide implements policy.Policy.
func (p pupil) Decide(obs *policy.Observation, next *policy.Allocation) {
	p.desk.now += obs.Elapsed
	p.Network, p.Study.Curiosity = p.desk.score.orders.network, p.desk.score.orders.curiosity
	p.Policy.Decide(obs, next)
	p.desk.handOver(obs)
}
