package colocation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"tailor/bench/qos"
	"tailor/bench/rig"
)

// Comparison runs contenders in turn, again and again, so that a drifting machine affects all alike.
type Comparison struct {
	Contenders []Contender
	Length     time.Duration // of one trial's load
	Repeats    int
	Seed       uint64

	// These are called around and during each trial, where set.
	Begin func(Trial)
	Watch func(Second)
	End   func(Trial, Outcome)
}

// Check refuses a comparison that could say nothing.
func (c Comparison) Check() error {
	if len(c.Contenders) == 0 || c.Repeats < 1 || c.Length < qos.Window {
		return fmt.Errorf("a comparison needs a contender, at least 1 repeat and trials of at least %v", qos.Window)
	}
	return nil
}

// Row sums up one contender's trials.
type Row struct {
	Contender string `json:"contender"`
	Title     string `json:"-"`

	QoS        rig.Estimate `json:"qos"`
	Late       rig.Estimate `json:"late"`
	P50        rig.Estimate `json:"p50_us"`
	P99        rig.Estimate `json:"p99_us"`
	BatchWork  rig.Estimate `json:"batch_work"`
	BatchCores rig.Estimate `json:"batch_cores"`
	OtherCores rig.Estimate `json:"other_cores"`
	// These are differences from cpu.idle within each repeat, where cpu.idle took part.
	QoSOverIdle   *rig.Estimate `json:"qos_over_idle,omitempty"`
	BatchOverIdle *rig.Estimate `json:"batch_work_over_idle,omitempty"`

	Outcomes []Outcome `json:"-"`
}

// Compare returns a row for each contender.
func (l *Lab) Compare(ctx context.Context, setup Setup, c Comparison) ([]Row, error) {
	rows := make([]Row, len(c.Contenders))
	for repeat := range c.Repeats {
		for turn := range c.Contenders {
			// Each repeat starts one contender later.
			i := (turn + repeat) % len(c.Contenders)
			trial := Trial{Setup: setup, Contender: c.Contenders[i], Schedule: setup.Wave(c.Length), Seed: c.Seed + uint64(repeat), Watch: c.Watch}
			if c.Begin != nil {
				c.Begin(trial)
			}
			outcome, err := l.Run(ctx, trial)
			if err == nil && outcome.Agent != nil && !outcome.Agent.Restored {
				err = errors.New("the agent did not restore the cgroups on SIGTERM")
			}
			if err != nil {
				return nil, fmt.Errorf("%s: %w", trial.Contender.Title, err)
			}
			if c.End != nil {
				c.End(trial, outcome)
			}
			rows[i].Contender, rows[i].Title = trial.Contender.Name, trial.Contender.Title
			rows[i].Outcomes = append(rows[i].Outcomes, outcome)
		}
	}
	summarise(rows)
	return rows, nil
}

func summarise(rows []Row) {
	idle := slices.IndexFunc(rows, func(r Row) bool { return r.Contender == reference })
	for i := range rows {
		row := &rows[i]
		over := func(value func(repeat int, o Outcome) float64) rig.Estimate {
			samples := make([]float64, len(row.Outcomes))
			for repeat, outcome := range row.Outcomes {
				samples[repeat] = value(repeat, outcome)
			}
			return rig.Estimated(samples)
		}
		row.QoS = over(func(_ int, o Outcome) float64 { return o.Load.QoS })
		row.Late = over(func(_ int, o Outcome) float64 { return o.Load.Late })
		row.P50 = over(func(_ int, o Outcome) float64 { return float64(o.Load.P50) })
		row.P99 = over(func(_ int, o Outcome) float64 { return float64(o.Load.P99) })
		row.BatchWork = over(func(_ int, o Outcome) float64 { return o.BatchWork })
		row.BatchCores = over(func(_ int, o Outcome) float64 { return o.BatchCores })
		row.OtherCores = over(func(_ int, o Outcome) float64 { return o.OtherCores })
		if idle >= 0 && i != idle {
			base := rows[idle].Outcomes
			row.QoSOverIdle = new(over(func(repeat int, o Outcome) float64 { return o.Load.QoS - base[repeat].Load.QoS }))
			row.BatchOverIdle = new(over(func(repeat int, o Outcome) float64 { return o.BatchWork - base[repeat].BatchWork }))
		}
	}
}
