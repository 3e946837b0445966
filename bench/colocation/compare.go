package colocation

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"

	"tailor/bench/qos"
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

// Estimate is a mean over repeats.
type Estimate struct {
	Mean float64 `json:"mean"`
	// Margin is half the width of the 95% interval, by Student's t. A single repeat has none.
	Margin *float64 `json:"margin,omitempty"`
}

func estimate(samples []float64) Estimate {
	mean, deviation := stat.MeanStdDev(samples, nil)
	if len(samples) < 2 {
		return Estimate{Mean: mean}
	}
	n := float64(len(samples))
	t := distuv.StudentsT{Sigma: 1, Nu: n - 1}.Quantile(0.975)
	return Estimate{Mean: mean, Margin: new(t * deviation / math.Sqrt(n))}
}

// Row sums up one contender's trials.
type Row struct {
	Contender string `json:"contender"`
	Title     string `json:"-"`

	QoS        Estimate `json:"qos"`
	P50        Estimate `json:"p50_us"`
	P99        Estimate `json:"p99_us"`
	BatchWork  Estimate `json:"batch_work"`
	BatchCores Estimate `json:"batch_cores"`
	OtherCores Estimate `json:"other_cores"`
	// These are differences from cpu.idle within each repeat, where cpu.idle took part.
	QoSOverIdle   *Estimate `json:"qos_over_idle,omitempty"`
	BatchOverIdle *Estimate `json:"batch_work_over_idle,omitempty"`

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
		over := func(value func(repeat int, o Outcome) float64) Estimate {
			samples := make([]float64, len(row.Outcomes))
			for repeat, outcome := range row.Outcomes {
				samples[repeat] = value(repeat, outcome)
			}
			return estimate(samples)
		}
		row.QoS = over(func(_ int, o Outcome) float64 { return o.Load.QoS })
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
