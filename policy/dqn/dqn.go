// Package dqn is the default policy: a dueling double deep Q-network, run in int8, that moves each
// service's share by one step at a time. One network serves every service, each with its own history.
package dqn

import (
	_ "embed" // for the default model
	"time"

	"tailor/policy"
	"tailor/policy/model"
	"tailor/policy/quant"
)

// Interval is the step that the network is trained at.
const Interval = 100 * time.Millisecond

//go:embed default.safetensors
var embedded []byte

// Names returns the features and actions that a model must have.
func Names() model.Names {
	var names model.Names
	new(history).describe(&state{names: &names.Features}, new(policy.Observation), new(policy.Service))
	for _, a := range actions {
		names.Actions = append(names.Actions, a.name)
	}
	return names
}

// Load reads a model file, or returns the embedded model if path is empty.
func Load(path string) (*model.Model, error) {
	if path == "" {
		return model.Parse(embedded, Names())
	}
	return model.Load(path, Names())
}

// Network estimates the value of each action in a state.
type Network interface {
	QValues(q, state []float32)
}

// Policy is a policy.Policy. Without a Study, it allocates only at its first decision.
type Policy struct {
	network Network
	// Study, if set before the first decision, has the policy explore and report what came of it.
	Study *Study

	seats   []seat
	state   state
	options options
	q       [len(actions)]float32
}

// seat is one service's place in the policy.
type seat struct {
	history
	trail trail
}

// New returns a policy that runs a model in int8.
func New(m *model.Model) *Policy { return With(quant.NewEvaluator(m.Int8)) }

// With returns a policy that runs any network.
func With(network Network) *Policy { return &Policy{network: network} }

// Interval implements policy.Policy.
func (*Policy) Interval() time.Duration { return Interval }

// Decide implements policy.Policy.
func (p *Policy) Decide(obs *policy.Observation, next *policy.Allocation) {
	if p.seats == nil {
		p.seats = make([]seat, len(obs.Services))
	}
	next.BatchIdle, next.Overlap = true, false
	for i := range obs.Services {
		seat, service := &p.seats[i], &obs.Services[i]
		if service.Stale || obs.Disturbed {
			seat.trail.forget()
		}
		if service.Stale || obs.Elapsed <= 0 {
			continue
		}
		seat.add(obs, service)
		open := p.options.list(&seat.history, obs, service)
		seat.describe(&p.state, obs, service)
		p.network.QValues(p.q[:], p.state.values)
		chosen := open.Best(p.q[:])
		if p.Study != nil {
			chosen = p.Study.step(&seat.trail, p.state.values, p.q[:], seat.reward(obs, service, p.Study.Outlook(i)), open)
		}
		next.Services[i] = p.options[chosen]
	}
}
