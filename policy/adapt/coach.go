// Package adapt lets the default policy go on learning on the host that it runs on.
//
// A Coach trains a copy of the network on what the policy has lately seen, and then has it take turns with
// the one in force. Only a clear winner is promoted, and it has to go on beating the original. The
// control step only hands over transitions and picks up orders: it never waits for the coach.
package adapt

import (
	"math/rand/v2"
	"time"

	"tailor/policy/learner"
	"tailor/policy/model"
	"tailor/policy/quant"
)

const (
	// stepsPerWork is how many gradient steps one call of Work takes at most.
	stepsPerWork = 3
	batchSize    = 64
	// replaySize is about twenty minutes of one service, in 2.5 MB.
	replaySize   = 4096
	learningRate = 2e-4
	// anchor is how far each step pulls the weights back to the original's. That keeps what it knows of
	// situations that the host has not been in lately.
	anchor = 1e-4
	// curiosity is the chance of trying another action, at a step that allows it.
	curiosity = 0.05
	studyTime = 10 * time.Minute

	// The rest after a lost trial doubles.
	shortestRest, longestRest = 5 * time.Minute, 4 * time.Hour
	// A learned model may hold far more than the original. Only a trial can show that the need has passed.
	recheckEvery = 30 * time.Minute
	mostUnscored = 30
	// A rest ends early when more than troubled of the windows in about troubleMemory were missed, and
	// twice as many as when it began.
	troubled, troubleMemory = 0.02, 5 * time.Minute
)

// State is what a coach is doing.
type State string

// The states.
const (
	Studying   State = "studying"
	Comparing  State = "comparing a new model with the one in force"
	Rechecking State = "comparing the learned model with the original"
	Resting    State = "resting"
)

// Progress counts what a coach has done.
type Progress struct {
	State                                             State
	Transitions, Steps, Trials, Promotions, Rollbacks uint64
}

// Coach learns from one host. Its policies run on one goroutine, and everything else on one other.
type Coach struct {
	Progress
	desk    desk
	learner *learner.Learner
	random  *rand.Rand

	original, current *model.Model
	trial             *trial
	unscored          int           // calls of Work since the last score
	spent, rest       time.Duration // in this state, and the length of the last rest
	missing, usual    float64       // the share of windows missed lately, and when the rest began
}

// New returns a coach that goes on from current, which is the original or was learned from it.
func New(original, current *model.Model, seed uint64) (*Coach, error) {
	l, err := learner.New(learner.Config{
		Shape: original.Float.Shape, Seed: seed, LearningRate: learningRate, BatchSize: batchSize, MaxGradient: 10,
		TargetEvery: 100, ReplaySize: replaySize, Alpha: 0.4, Beta: 1,
	})
	if err == nil {
		err = l.SetNetwork(current.Float)
	}
	if err != nil {
		return nil, err
	}
	c := &Coach{learner: l, random: rand.New(rand.NewPCG(seed, 2)), original: original, current: current}
	c.desk.open(original.Float.Shape.Inputs, seed)
	c.enter(Studying)
	return c, nil
}

// Current returns the model in force, which is the original unless another has been promoted.
func (c *Coach) Current() *model.Model { return c.current }

// StandDown leaves the policy with the model in force, and no exploring, when Work will not be called again.
func (c *Coach) StandDown() { c.enter(Resting) }

// Work catches up with the policy, and takes a few gradient steps if it is studying. Call it about once
// a second; less often only makes learning slower.
func (c *Coach) Work() {
	for range len(c.desk.written) {
		n := <-c.desk.written
		if c.learner.Add(n.Transition) {
			c.Transitions++
		}
		c.desk.blank <- n
	}
	c.unscored++
	for range len(c.desk.scores) {
		c.unscored = 0
		c.take(<-c.desk.scores)
	}
	// Control is paused, or disturbed all the time: there is nothing new to learn, and no trial can be judged.
	if c.unscored == mostUnscored && c.State != Resting {
		c.rest = max(c.rest, shortestRest)
		c.enter(Resting)
	}
	if c.State != Studying || c.learner.Len() < batchSize {
		return
	}
	for range stepsPerWork {
		c.learner.Step()
		c.Steps++
	}
	c.learner.Network().Approach(c.original.Float, anchor*stepsPerWork)
}

func (c *Coach) take(s score) {
	c.spent += s.elapsed
	if s.Windows > 0 {
		c.missing += float64(s.elapsed) / float64(troubleMemory+s.elapsed) * (float64(s.Missed)/float64(s.Windows) - c.missing)
	}
	switch c.State {
	case Studying:
		if c.spent >= studyTime {
			c.challenge()
		}
	case Resting:
		if inTrouble := c.missing > max(troubled, 2*c.usual); c.spent >= c.rest || inTrouble {
			c.wake(inTrouble)
		}
	case Comparing, Rechecking:
		c.conclude(c.trial.take(s, func() int { return c.random.IntN(2) }))
	}
}

func (c *Coach) wake(inTrouble bool) {
	if inTrouble {
		c.rest = 0
	}
	if c.current != c.original {
		c.compare(c.original, Rechecking)
	} else {
		c.study()
	}
}

// study goes on with the network that is being trained while services suffer, and otherwise starts again
// from the one in force, so that noise does not build up.
func (c *Coach) study() {
	if c.missing < troubled {
		_ = c.learner.SetNetwork(c.current.Float) // New has checked the shape
	}
	c.enter(Studying)
}

func (c *Coach) challenge() {
	candidate, err := model.New(c.learner.Network(), c.original.Names, map[string]string{"learned": "on the host"})
	if err != nil { // training has diverged
		_ = c.learner.SetNetwork(c.current.Float)
		c.enter(Studying)
		return
	}
	c.compare(candidate, Comparing)
}

func (c *Coach) compare(other *model.Model, state State) {
	c.trial = &trial{model: other, orders: [2]*orders{follow(c.current, 0), follow(other, 0)}}
	c.Trials++
	c.enter(state)
}

func (c *Coach) conclude(r result) {
	switch {
	case r == undecided:
		c.desk.orders.Store(c.trial.orders[c.trial.side])
	case r == won && c.State == Rechecking:
		c.current = c.original
		c.Rollbacks++
		c.study()
	case r == won:
		c.current, c.rest = c.trial.model, 0
		c.Promotions++
		c.study()
	case c.State == Rechecking:
		c.study()
	default:
		c.rest, c.usual = min(max(2*c.rest, shortestRest), longestRest), c.missing
		if c.current != c.original {
			c.rest = min(c.rest, recheckEvery)
		}
		c.enter(Resting)
	}
}

func (c *Coach) enter(state State) {
	c.State, c.spent = state, 0
	switch state {
	case Studying:
		c.desk.orders.Store(follow(c.current, curiosity))
	case Resting:
		c.desk.orders.Store(follow(c.current, 0))
	case Comparing, Rechecking:
		c.desk.orders.Store(c.trial.orders[c.trial.side])
	}
}

func follow(m *model.Model, curiosity float64) *orders {
	return &orders{quant.NewEvaluator(m.Int8), curiosity}
}
