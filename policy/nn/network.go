// Package nn is a float32 multilayer perceptron with ReLU units that estimates one Q-value per action.
//
// Callers pass the destination and the random source, and nothing allocates after construction where
// AVX2 is available. Results do not depend on the number of cores, but their last bits depend on the
// instruction set. A slice of the wrong length is a programming error and panics.
package nn

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"gonum.org/v1/gonum/blas/blas32"
)

const (
	maxWidth = 4096
	maxDepth = 16
)

// Shape is the architecture of a network.
type Shape struct {
	Inputs  int
	Hidden  []int
	Actions int
	// Dueling makes the last layer give an advantage per action and then the value of the state.
	Dueling bool
}

// Widths returns the number of inputs, and then the number of outputs of each layer.
func (s Shape) Widths() []int {
	head := s.Actions
	if s.Dueling {
		head++
	}
	return slices.Concat([]int{s.Inputs}, s.Hidden, []int{head})
}

// Params returns the number of weights and biases.
func (s Shape) Params() (count int) {
	widths := s.Widths()
	for i, outputs := range widths[1:] {
		count += (widths[i] + 1) * outputs
	}
	return count
}

// Equal reports whether the two shapes are the same.
func (s Shape) Equal(other Shape) bool {
	return s.Dueling == other.Dueling && slices.Equal(s.Widths(), other.Widths())
}

// Validate reports why no network can have this shape.
func (s Shape) Validate() error {
	widths := s.Widths()
	if s.Actions < 1 || len(s.Hidden) > maxDepth || slices.Min(widths) < 1 || slices.Max(widths) > maxWidth {
		return fmt.Errorf("a network needs an action, at most %d hidden layers and 1 to %d units in each layer, not %v",
			maxDepth, maxWidth, widths)
	}
	return nil
}

// QValues turns the last layer's outputs for one state into its Q-values.
func (s Shape) QValues(q, head []float32) {
	if !s.Dueling {
		copy(q[:s.Actions], head)
		return
	}
	shift := head[s.Actions] - sum(head[:s.Actions])/float32(s.Actions)
	for a, advantage := range head[:s.Actions] {
		q[a] = advantage + shift
	}
}

// headGradient is the derivative of QValues.
func (s Shape) headGradient(dHead, dQ []float32) {
	if !s.Dueling {
		copy(dHead, dQ)
		return
	}
	total := sum(dQ)
	mean := total / float32(s.Actions)
	for a, d := range dQ {
		dHead[a] = d - mean
	}
	dHead[s.Actions] = total
}

func sum(values []float32) (total float32) {
	for _, v := range values {
		total += v
	}
	return total
}

// Network holds the parameters of a perceptron, or a gradient with respect to them.
type Network struct {
	Shape  Shape
	Params []float32 // every weight and bias
	Layers []Layer   // views of Params
}

// Layer computes inputs × Weights + Bias.
type Layer struct {
	Weights blas32.General // a row per input, a column per output
	Bias    []float32
}

// New returns a network of a valid shape with all parameters zero.
func New(shape Shape) *Network {
	widths := shape.Widths()
	n := &Network{Shape: shape, Params: make([]float32, shape.Params())}
	rest := n.Params
	for i, outputs := range widths[1:] {
		weights := matrix(rest, widths[i], outputs)
		rest = rest[len(weights.Data):]
		n.Layers = append(n.Layers, Layer{Weights: weights, Bias: rest[:outputs]})
		rest = rest[outputs:]
	}
	return n
}

// Randomize draws every parameter uniformly from ±1/√inputs of its layer.
func (n *Network) Randomize(rng *rand.Rand) {
	for _, layer := range n.Layers {
		bound := float32(1 / math.Sqrt(float64(layer.Weights.Rows)))
		for _, values := range [][]float32{layer.Weights.Data, layer.Bias} {
			for i := range values {
				values[i] = bound * (2*rng.Float32() - 1)
			}
		}
	}
}

// Clone returns an independent copy.
func (n *Network) Clone() *Network {
	clone := New(n.Shape)
	copy(clone.Params, n.Params)
	return clone
}

// Approach moves every parameter the given fraction of the way to other's.
func (n *Network) Approach(other *Network, fraction float32) {
	blas32.Scal(1-fraction, vector(n.Params))
	blas32.Axpy(fraction, vector(other.Params), vector(n.Params))
}

func matrix(data []float32, rows, cols int) blas32.General {
	return blas32.General{Rows: rows, Cols: cols, Stride: cols, Data: data[:rows*cols]}
}

func vector(data []float32) blas32.Vector {
	return blas32.Vector{N: len(data), Inc: 1, Data: data}
}
