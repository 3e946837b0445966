package nn

import (
	"slices"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"
)

// Pass is the working memory for running batches through networks of one shape. It serves one goroutine.
type Pass struct {
	rows   int         // in the last batch
	values [][]float32 // the states of the last batch, then each layer's outputs
	deltas [][]float32 // the gradient with respect to each layer's outputs
	ones   []float32
}

// NewPass returns working memory for batches of up to maxRows states.
func NewPass(shape Shape, maxRows int) *Pass {
	p := &Pass{values: [][]float32{nil}, ones: slices.Repeat([]float32{1}, maxRows)}
	for _, width := range shape.Widths()[1:] {
		p.values = append(p.values, make([]float32, maxRows*width))
		p.deltas = append(p.deltas, make([]float32, maxRows*width))
	}
	return p
}

// Forward writes to q a row of Q-values for each row of states.
func (p *Pass) Forward(q []float32, net *Network, states []float32) {
	p.rows, p.values[0] = len(states)/net.Shape.Inputs, states
	var out blas32.General
	for i, layer := range net.Layers {
		in := matrix(p.values[i], p.rows, layer.Weights.Rows)
		if i > 0 {
			keepWherePositive(in.Data, in.Data)
		}
		out = matrix(p.values[i+1], p.rows, layer.Weights.Cols)
		for r := range p.rows {
			copy(row(out, r), layer.Bias)
		}
		blas32.Gemm(blas.NoTrans, blas.NoTrans, 1, in, layer.Weights, 1, out)
	}
	for r := range p.rows {
		net.Shape.QValues(q[r*net.Shape.Actions:], row(out, r))
	}
}

// Backward writes to gradient the derivative of a loss with respect to net's parameters, given its
// derivative dQ with respect to the results of the last Forward, whose states must not have changed.
func (p *Pass) Backward(gradient, net *Network, dQ []float32) {
	last := len(net.Layers) - 1
	delta := matrix(p.deltas[last], p.rows, net.Layers[last].Weights.Cols)
	for r := range p.rows {
		net.Shape.headGradient(row(delta, r), dQ[r*net.Shape.Actions:][:net.Shape.Actions])
	}
	for i := last; i >= 0; i-- {
		weights, dLayer := net.Layers[i].Weights, gradient.Layers[i]
		in := matrix(p.values[i], p.rows, weights.Rows)
		blas32.Gemm(blas.Trans, blas.NoTrans, 1, in, delta, 0, dLayer.Weights)
		blas32.Gemm(blas.NoTrans, blas.NoTrans, 1, matrix(p.ones, 1, p.rows), delta, 0, matrix(dLayer.Bias, 1, weights.Cols))
		if i > 0 {
			below := matrix(p.deltas[i-1], p.rows, weights.Rows)
			blas32.Gemm(blas.NoTrans, blas.Trans, 1, delta, weights, 0, below)
			keepWherePositive(below.Data, in.Data)
			delta = below
		}
	}
}

func row(m blas32.General, r int) []float32 {
	return m.Data[r*m.Stride:][:m.Cols]
}

// keepWherePositiveGo zeroes the values whose gate is not positive. That is ReLU when the values are
// their own gates, and its derivative otherwise.
func keepWherePositiveGo(values, gates []float32) {
	for i, gate := range gates {
		if !(gate > 0) {
			values[i] = 0
		}
	}
}
