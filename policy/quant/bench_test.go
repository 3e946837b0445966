package quant

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/gonum"

	"tailor/policy/nn"
)

// stockForward is inference in float32 with gonum as it comes.
func stockForward(net *nn.Network) func(q, state []float32) {
	var outputs [][]float32
	for _, layer := range net.Layers {
		outputs = append(outputs, slices.Clone(layer.Bias))
	}
	return func(q, in []float32) {
		for l, layer := range net.Layers {
			w, out := layer.Weights, outputs[l]
			copy(out, layer.Bias)
			gonum.Implementation{}.Sgemv(blas.Trans, w.Rows, w.Cols, 1, w.Data, w.Stride, in, 1, 1, out, 1)
			if l < len(net.Layers)-1 {
				for j := range out {
					out[j] = max(out[j], 0)
				}
			}
			in = out
		}
		net.Shape.QValues(q, in)
	}
}

// BenchmarkInference times one decision back to back, and as the agent makes it: after a sleep, when it
// reports the median.
func BenchmarkInference(b *testing.B) {
	const states = 64
	for _, shape := range []nn.Shape{tailorShape, thesisShape} {
		rng, net := rand.New(rand.NewPCG(1, 0)), nn.New(shape)
		net.Randomize(rng)
		q, inputs := make([]float32, shape.Actions), fill(make([]float32, states*shape.Inputs), rng, 1)
		for _, engine := range []struct {
			name  string
			infer func(q, state []float32)
		}{{"int8", evaluator(b, net).QValues}, {"gonum", stockForward(net)}} {
			name := fmt.Sprintf("%d-inputs/%s", shape.Inputs, engine.name)
			infer := func(i int) { engine.infer(q, inputs[i%states*shape.Inputs:][:shape.Inputs]) }
			b.Run(name+"/hot", func(b *testing.B) {
				for i := 0; b.Loop(); i++ {
					infer(i)
				}
			})
			b.Run(name+"/slept", func(b *testing.B) {
				var times []time.Duration
				for b.Loop() {
					time.Sleep(100 * time.Millisecond)
					began := time.Now()
					infer(len(times))
					times = append(times, time.Since(began))
				}
				slices.Sort(times)
				b.ReportMetric(float64(times[len(times)/2]), "ns/op")
			})
		}
	}
}
