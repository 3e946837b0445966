package fidelity

import (
	"context"
	"math"
	"time"

	"tailor/agent/config"
	"tailor/bench/loadgen"
	"tailor/bench/scenario"
	"tailor/bench/sim"
	"tailor/bench/workload"
)

// Model is all that the simulator is told of the service.
type Model struct {
	CPUs int `json:"-"`
	// Cost is the mean CPU time of a request that follows straight on another.
	Cost loadgen.Micros `json:"cost_us"`
	// Cold is the extra cost, as a fraction, of a request that finds the service asleep.
	Cold float64 `json:"cold"`
	// Generator is the CPU time that the load generator takes from the service's CPUs for each request.
	Generator loadgen.Micros `json:"generator_us"`
	// Delay is the rest of a request's latency at light load: wake-ups, the network stack and the client.
	Delay loadgen.Micros `json:"delay_us"`
}

// The service is calibrated at these shares of its capacity.
const lightLoad, overload = 0.25, 2

// calibrate takes the warm cost from a brief overload, and the rest from a light load. Of all their
// latencies it uses only the light load's median.
func (s *service) calibrate(ctx context.Context, length time.Duration) (Model, error) {
	m := Model{CPUs: s.cpus.Count(), Cost: loadgen.InMicros(requestCost)}
	warm, err := s.send(ctx, overload*m.capacity(), length/10)
	if err != nil {
		return m, err
	}
	m.Cost = warm.cost
	light, err := s.send(ctx, lightLoad*m.capacity(), length/2)
	if err != nil {
		return m, err
	}
	asleep := math.Pow(1-lightLoad, float64(m.CPUs))
	m.Cold = max(float64(light.cost/m.Cost)-1, 0) / asleep
	if !s.generator.Intersect(s.cpus).Empty() {
		m.Generator = light.generatorCost
	}
	undelayed, err := m.simulate(light.arrivals)
	m.Delay = max(light.P50-undelayed.P50, 0)
	return m, err
}

// capacity is the rate that would keep every CPU busy.
func (m Model) capacity() float64 {
	return float64(m.CPUs) / (m.Cost + m.Generator).Duration().Seconds()
}

func (m Model) simulate(arrivals []sim.Arrival) (Latency, error) {
	length := arrivals[len(arrivals)-1].Due + time.Second
	result, err := sim.Replay(&scenario.Scenario{
		Duration: length,
		Host:     scenario.Host{Nodes: 1, Caches: 1, Cores: m.CPUs, Threads: 1},
		Services: []scenario.Service{{
			SLO: config.SLO{Percentile: 99, Latency: time.Second}, Isolation: config.Shared, Workers: m.CPUs,
			Load: scenario.Load{Peak: m.capacity(), Period: length},
			Work: scenario.Work{
				CPU: m.Cost.Duration(), Spread: workload.DefaultSpread, Cold: m.Cold, After: m.Generator.Duration(), Delay: m.Delay.Duration(),
			},
		}},
	}, arrivals)
	return Latency{P50: loadgen.Micros(result.P50), P99: loadgen.Micros(result.P99)}, err
}
