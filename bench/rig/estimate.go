package rig

import (
	"math"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"
)

// Estimate is a mean over repeats.
type Estimate struct {
	Mean float64 `json:"mean"`
	// Margin is half the width of the 95% interval, by Student's t. A single repeat has none.
	Margin *float64 `json:"margin,omitempty"`
}

// Estimated sums up the repeats of a measurement.
func Estimated(samples []float64) Estimate {
	mean, deviation := stat.MeanStdDev(samples, nil)
	if len(samples) < 2 {
		return Estimate{Mean: mean}
	}
	n := float64(len(samples))
	t := distuv.StudentsT{Sigma: 1, Nu: n - 1}.Quantile(0.975)
	return Estimate{Mean: mean, Margin: new(t * deviation / math.Sqrt(n))}
}
