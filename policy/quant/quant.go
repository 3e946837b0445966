// Package quant runs a network whose weights are 8-bit integers.
//
// Each output has its own weight scale. A layer's inputs are scaled to 16-bit integers afresh in every
// inference, since the gaps between Q-values are too small for 8. Inference does not allocate, its result
// is finite whatever the state, and it is the same to the bit on every processor: sums are exact
// integers, and no floating-point multiplication is fused with an addition.
package quant

import (
	"fmt"
	"math"
	"slices"

	"tailor/policy/nn"
)

const (
	maxWeight = 127
	// MaxParameter bounds the magnitude of the weights and biases that can be quantised. With the bounds
	// on activations it rules out overflow.
	MaxParameter = 1e6
)

// Network is a quantised network. It is never changed, so any number of Evaluators can share it.
type Network struct {
	Shape  nn.Shape
	Layers []Layer
}

// Layer computes output j as Bias[j] + Scales[j] × Σ Weights[i×outputs+j] × input i.
type Layer struct {
	Weights []int8
	Scales  []float32
	Bias    []float32
}

// Quantize rounds net's weights. It fails if training has diverged.
func Quantize(net *nn.Network) (*Network, error) {
	for _, p := range net.Params {
		if !(abs(p) <= MaxParameter) {
			return nil, fmt.Errorf("the network has a weight of %g, outside ±%g", p, MaxParameter)
		}
	}
	quantized := &Network{Shape: net.Shape}
	for _, source := range net.Layers {
		weights, outputs := source.Weights.Data, source.Weights.Cols
		layer := Layer{make([]int8, len(weights)), make([]float32, outputs), slices.Clone(source.Bias)}
		for j := range outputs {
			peak := float32(minPeak)
			for i := j; i < len(weights); i += outputs {
				peak = max(peak, abs(weights[i]))
			}
			layer.Scales[j] = peak / maxWeight
			for i := j; i < len(weights); i += outputs {
				layer.Weights[i] = int8(math.RoundToEven(float64(weights[i] / layer.Scales[j])))
			}
		}
		quantized.Layers = append(quantized.Layers, layer)
	}
	return quantized, nil
}

func abs(x float32) float32 { return max(x, -x) }
