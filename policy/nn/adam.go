package nn

import (
	"math"

	"gonum.org/v1/gonum/blas/blas32"
)

const (
	adamBeta1   = 0.9
	adamBeta2   = 0.999
	adamEpsilon = 1e-8
	// gradientFloor is added to every gradient. Without it the moments of a dead unit decay into
	// denormal numbers, which some processors handle a hundred times more slowly.
	gradientFloor = 1e-16
)

// Adam is the optimiser of Kingma and Ba, for one network.
type Adam struct {
	mean, square []float32
	steps        float64
}

// adamFactors are the constants of one step.
type adamFactors struct {
	scale, floor     float32 // applied to the gradient
	beta1, restBeta1 float32
	beta2, restBeta2 float32
	rate, epsilon    float32 // both corrected for the moments' start at zero
}

// NewAdam returns an optimiser for networks of net's shape.
func NewAdam(net *Network) *Adam {
	return &Adam{mean: make([]float32, len(net.Params)), square: make([]float32, len(net.Params))}
}

// Step moves net against the gradient, scaled down to a norm of maxNorm unless that is 0.
// A gradient that is not finite is ignored, so that one bad batch cannot destroy the network.
func (a *Adam) Step(net, gradient *Network, rate, maxNorm float64) {
	norm := math.Sqrt(float64(blas32.Dot(vector(gradient.Params), vector(gradient.Params))))
	if math.IsNaN(norm) || math.IsInf(norm, 0) {
		return
	}
	scale := 1.0
	if maxNorm > 0 && norm > maxNorm {
		scale = maxNorm / norm
	}
	a.steps++
	correction := math.Sqrt(1 - math.Pow(adamBeta2, a.steps))
	adamUpdate(net.Params, gradient.Params, a.mean, a.square, &adamFactors{
		scale: float32(scale), floor: gradientFloor,
		beta1: adamBeta1, restBeta1: 1 - adamBeta1,
		beta2: adamBeta2, restBeta2: 1 - adamBeta2,
		rate:    float32(rate * correction / (1 - math.Pow(adamBeta1, a.steps))),
		epsilon: float32(adamEpsilon * correction),
	})
}

func adamUpdateGo(params, gradient, mean, square []float32, f *adamFactors) {
	for i := range params {
		g := gradient[i]*f.scale + f.floor
		mean[i] = f.beta1*mean[i] + f.restBeta1*g
		square[i] = f.beta2*square[i] + f.restBeta2*(g*g)
		params[i] -= f.rate * mean[i] / (float32(math.Sqrt(float64(square[i]))) + f.epsilon)
	}
}
