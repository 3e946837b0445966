package quant

import (
	"math"
	"slices"

	"tailor/policy/nn"
)

const (
	blockWidth = 32 // outputs computed together
	halfBlock  = blockWidth / 2
	lowBias    = 128 // added to a weight in the low byte of a word

	// Activations are clamped to ±maxActivation, and scaled as if the largest were at least minPeak.
	maxActivation = 1e18
	minPeak       = 1e-15
)

// block holds everything about blockWidth outputs in the order in which the kernel reads it.
type block struct {
	// Each pair of inputs has a cache line. Word j of an input holds output j's weight in its low byte and
	// output j+halfBlock's in its high byte, which lets the kernel multiply without widening them.
	weights      [][halfBlock][2]int16
	scales, bias [blockWidth]float32
}

type packedLayer struct {
	blocks []block
	limit  float32 // the largest quantised input, such that no sum overflows 32 bits
	floor  float32 // the lowest output: 0 makes ReLU
}

// Evaluator is a network laid out for inference, with its working memory. It serves one goroutine.
type Evaluator struct {
	shape     nn.Shape
	layers    []packedLayer
	values    []float32
	quantized []int16
}

// NewEvaluator prepares net for inference.
func NewEvaluator(net *Network) *Evaluator {
	widths := net.Shape.Widths()
	widest := padded(slices.Max(widths))
	e := &Evaluator{shape: net.Shape, values: make([]float32, widest), quantized: make([]int16, widest)}
	for l, layer := range net.Layers {
		e.layers = append(e.layers, pack(layer, widths[l], widths[l+1]))
	}
	e.layers[len(e.layers)-1].floor = -maxActivation
	return e
}

func padded(width int) int { return (width + blockWidth - 1) / blockWidth * blockWidth }

func pack(layer Layer, inputs, outputs int) packedLayer {
	pairs, blocks := (inputs+1)/2, make([]block, padded(outputs)/blockWidth)
	weights := make([][halfBlock][2]int16, len(blocks)*pairs)
	for j := range outputs {
		b, column := &blocks[j/blockWidth], j%blockWidth
		b.weights = weights[j/blockWidth*pairs:][:pairs]
		b.scales[column], b.bias[column] = layer.Scales[j], layer.Bias[j]
		for i := range inputs {
			word, weight := &b.weights[i/2][column%halfBlock][i%2], int16(layer.Weights[i*outputs+j])
			if column < halfBlock {
				*word |= weight + lowBias
			} else {
				*word |= weight << 8
			}
		}
	}
	return packedLayer{blocks: blocks, limit: float32(min(math.MaxInt16, math.MaxInt32/(maxWeight*inputs)))}
}

// QValues writes the state's Q-values to q. A feature that is NaN counts as 0.
func (e *Evaluator) QValues(q, state []float32) {
	in := e.values[:padded(e.shape.Inputs)]
	clear(in)
	var peak float32
	for i, x := range state[:e.shape.Inputs] {
		if !math.IsNaN(float64(x)) {
			in[i] = max(-maxActivation, min(x, maxActivation))
			peak = max(peak, abs(in[i]))
		}
	}
	for l := range e.layers {
		layer := &e.layers[l]
		peak = max(peak, minPeak)
		quantized := e.quantized[:len(in)]
		round(quantized, in, layer.limit/peak)
		in = e.values[:len(layer.blocks)*blockWidth]
		peak = multiply(in, layer.blocks, quantized, peak/layer.limit, layer.floor)
	}
	e.shape.QValues(q, in)
}

// roundGo writes values × factor to dst, rounded to the nearest even integer.
func roundGo(dst []int16, values []float32, factor float32) {
	for i, value := range values {
		dst[i] = int16(math.RoundToEven(float64(value * factor)))
	}
}

// multiplyGo computes a layer from inputs in units of step. It returns the largest output, or 0 if that is more.
func multiplyGo(out []float32, blocks []block, in []int16, step, floor float32) (peak float32) {
	for i := range blocks {
		b := &blocks[i]
		var sums [blockWidth]int32
		for pair := range b.weights {
			even, odd, weights := int32(in[2*pair]), int32(in[2*pair+1]), &b.weights[pair]
			if even|odd == 0 {
				continue
			}
			for j := range weights {
				first, second := int32(weights[j][0]), int32(weights[j][1])
				sums[j] += even*(first&0xff-lowBias) + odd*(second&0xff-lowBias)
				sums[j+halfBlock] += even*(first>>8) + odd*(second>>8)
			}
		}
		for j, sum := range sums {
			// The outer conversion forbids a fused multiply-add, which would round differently.
			value := float32(float32(sum)*b.scales[j]*step) + b.bias[j]
			value = min(max(value, floor), maxActivation)
			out[i*blockWidth+j], peak = value, max(peak, value)
		}
	}
	return peak
}
