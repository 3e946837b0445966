package nn

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"
	"gonum.org/v1/gonum/blas/gonum"
	"pgregory.net/rapid"
)

func normals(rng *rand.Rand, n int) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(rng.NormFloat64())
	}
	return values
}

func requireClose(t rapid.TB, got, want []float32, tolerance float64) {
	t.Helper()
	for i := range want {
		if !(math.Abs(float64(got[i]-want[i])) <= tolerance) {
			t.Fatalf("element %d is %g, want %g", i, got[i], want[i])
		}
	}
}

// exactLoss is Σ dQ·Q for one state, computed independently and in float64.
func exactLoss(net *Network, state, dQ []float32) (loss float64) {
	var in []float64
	for _, x := range state {
		in = append(in, float64(x))
	}
	for l, layer := range net.Layers {
		out := make([]float64, len(layer.Bias))
		for j := range out {
			out[j] = float64(layer.Bias[j])
			for i, x := range in {
				out[j] += x * float64(layer.Weights.Data[i*len(out)+j])
			}
			if l < len(net.Layers)-1 {
				out[j] = max(out[j], 0)
			}
		}
		in = out
	}
	for a, d := range dQ {
		q := in[a]
		if net.Shape.Dueling {
			q += in[len(dQ)]
			for _, advantage := range in[:len(dQ)] {
				q -= advantage / float64(len(dQ))
			}
		}
		loss += float64(d) * q
	}
	return loss
}

func TestGradientsMatchFiniteDifferences(t *testing.T) {
	const rows = 6
	for _, shape := range []Shape{
		{Inputs: 3, Actions: 2},
		{Inputs: 5, Hidden: []int{9}, Actions: 4},
		{Inputs: 7, Hidden: []int{20, 17}, Actions: 5, Dueling: true},
	} {
		rng := rand.New(rand.NewPCG(1, 2))
		net, gradient, pass := New(shape), New(shape), NewPass(shape, rows)
		net.Randomize(rng)
		states, dQ, q := normals(rng, rows*shape.Inputs), normals(rng, rows*shape.Actions), make([]float32, rows*shape.Actions)
		loss := func() (total float64) {
			for r := range rows {
				total += exactLoss(net, states[r*shape.Inputs:][:shape.Inputs], dQ[r*shape.Actions:][:shape.Actions])
			}
			return total
		}
		pass.Forward(q, net, states)
		requireClose(t, []float32{blas32.Dot(vector(q), vector(dQ))}, []float32{float32(loss())}, 1e-4)
		pass.Backward(gradient, net, dQ)

		want := make([]float32, len(net.Params))
		for i, value := range net.Params {
			low, high := value-1e-6, value+1e-6
			net.Params[i] = high
			rise := loss()
			net.Params[i] = low
			rise -= loss()
			net.Params[i] = value
			want[i] = float32(rise / float64(high-low))
		}
		requireClose(t, gradient.Params, want, 1e-4)
	}
}

func TestGemmAgreesWithGonum(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		m, n, k := 1+rng.IntN(14), 1+rng.IntN(50), rapid.SampledFrom([]int{1, 3, 8, 13, 256, 301}).Draw(t, "k")
		operand := func(rows, cols int) (blas.Transpose, []float32, int) {
			transpose := blas.NoTrans
			if rng.IntN(2) == 0 {
				transpose, rows, cols = blas.Trans, cols, rows
			}
			stride := cols + rng.IntN(3)
			return transpose, normals(rng, (rows-1)*stride+cols), stride
		}
		tA, a, lda := operand(m, k)
		tB, b, ldb := operand(k, n)
		ldc, beta := n+rng.IntN(3), float32(rng.IntN(3))
		got := normals(rng, m*ldc+20) // the excess must stay untouched
		want := slices.Clone(got)
		blas32.Implementation().Sgemm(tA, tB, m, n, k, 1, a, lda, b, ldb, beta, got, ldc)
		gonum.Implementation{}.Sgemm(tA, tB, m, n, k, 1, a, lda, b, ldb, beta, want, ldc)
		requireClose(t, got, want, 1e-3)
	})
}

func TestKernelsAgreeWithTheirTwins(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	factors := &adamFactors{0.5, 0.01, 0.9, 0.1, 0.8, 0.2, 0.3, 0.05}
	for n := range 40 {
		got, gates := normals(rng, n), normals(rng, n)
		want := slices.Clone(got)
		keepWherePositive(got, gates)
		keepWherePositiveGo(want, gates)
		requireClose(t, got, want, 0)

		got = slices.Concat(normals(rng, 2*n), slices.Repeat([]float32{0.7}, n))
		want = slices.Clone(got)
		adamUpdate(got[:n], gates, got[n:2*n], got[2*n:], factors)
		adamUpdateGo(want[:n], gates, want[n:2*n], want[2*n:], factors)
		requireClose(t, got, want, 1e-5)
	}
}

func TestAdam(t *testing.T) {
	shape := Shape{Inputs: 1, Actions: 1}
	net, gradient := New(shape), New(shape)
	adam := NewAdam(net)

	copy(gradient.Params, []float32{30, -40})
	adam.Step(net, gradient, 0.1, 5)
	requireClose(t, net.Params, []float32{-0.1, 0.1}, 1e-6) // the first step is the rate, whatever the gradient
	requireClose(t, adam.mean, []float32{0.3, -0.4}, 1e-6)  // clipped to a tenth

	gradient.Params[0] = float32(math.NaN())
	adam.Step(net, gradient, 0.1, 5)
	requireClose(t, net.Params, []float32{-0.1, 0.1}, 1e-6)

	clear(gradient.Params)
	for range 100_000 {
		adam.Step(net, gradient, 0.1, 5)
	}
	if smallest := min(slices.Min(adam.mean), slices.Min(adam.square)); smallest < 0x1p-126 {
		t.Errorf("a moment decayed to %g, which is not a normal number", smallest)
	}
}

func TestApproach(t *testing.T) {
	shape := Shape{Inputs: 1, Actions: 1}
	net, other := New(shape), New(shape)
	copy(net.Params, []float32{4, 0})
	copy(other.Params, []float32{8, -4})
	net.Approach(other, 0.25)
	requireClose(t, net.Params, []float32{5, -1}, 0)
}
