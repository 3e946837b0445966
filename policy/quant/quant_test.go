package quant

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"tailor/policy/nn"
)

var (
	tailorShape = nn.Shape{Inputs: 79, Hidden: []int{128, 128}, Actions: 13, Dueling: true}
	thesisShape = nn.Shape{Inputs: 13, Hidden: []int{512, 256, 128}, Actions: 5}
)

// fill gives values in ±scale by exact arithmetic, so that they are the same on every processor.
func fill(values []float32, rng *rand.Rand, scale float32) []float32 {
	for i := range values {
		values[i] = float32(rng.IntN(1<<16+1)-1<<15) / (1 << 15) * scale
	}
	return values
}

func evaluator(tb rapid.TB, net *nn.Network) *Evaluator {
	quantized, err := Quantize(net)
	if err != nil {
		tb.Fatal(err)
	}
	return NewEvaluator(quantized)
}

func bits(values []float32) (all []uint32) {
	for _, v := range values {
		all = append(all, math.Float32bits(v))
	}
	return all
}

func TestCloseToFloat(t *testing.T) {
	for _, shape := range []nn.Shape{tailorShape, thesisShape, {Inputs: 3, Actions: 2}} {
		rng, net := rand.New(rand.NewPCG(1, 0)), nn.New(shape)
		net.Randomize(rng)
		e, pass := evaluator(t, net), nn.NewPass(shape, 1)
		state, got, want := make([]float32, shape.Inputs), make([]float32, shape.Actions), make([]float32, shape.Actions)
		var miss, size float64
		for range 50 {
			e.QValues(got, fill(state, rng, 3))
			pass.Forward(want, net, state)
			for a := range want {
				miss, size = miss+float64(abs(got[a]-want[a])), size+float64(abs(want[a]))
			}
		}
		if miss > 0.005*float64(len(net.Layers))*size { // rounding costs each layer about 1/254
			t.Errorf("%v: Q-values are %.2f%% off", shape, 100*miss/size)
		}
		if n := testing.AllocsPerRun(5, func() { e.QValues(got, state) }); n != 0 {
			t.Errorf("%g allocations", n)
		}
	}
}

func TestKernelsAreIdenticalAndFinite(t *testing.T) {
	chosenRound, chosenMultiply := round, multiply
	rapid.Check(t, func(t *rapid.T) {
		shape := nn.Shape{
			Inputs:  rapid.IntRange(1, 40).Draw(t, "inputs"),
			Hidden:  rapid.SliceOfN(rapid.IntRange(1, 140), 0, 4).Draw(t, "hidden"),
			Actions: rapid.IntRange(1, 40).Draw(t, "actions"), Dueling: rapid.Bool().Draw(t, "dueling"),
		}
		rng, net := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0)), nn.New(shape)
		fill(net.Params, rng, rapid.SampledFrom([]float32{0.3, 1, MaxParameter, 1e-30, 0}).Draw(t, "weights"))
		state := fill(make([]float32, shape.Inputs), rng, rapid.SampledFrom([]float32{1, 50, 1e38, 1e-40, 0}).Draw(t, "features"))
		state[0] = float32(rapid.SampledFrom([]float64{0, 1, math.NaN(), math.Inf(-1)}).Draw(t, "first"))

		e, got, want := evaluator(t, net), make([]float32, shape.Actions), make([]float32, shape.Actions)
		round, multiply = roundGo, multiplyGo
		e.QValues(want, state)
		round, multiply = chosenRound, chosenMultiply
		e.QValues(got, state)
		if !slices.Equal(bits(got), bits(want)) || !(abs(slices.Max(got)) <= math.MaxFloat32) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

// The expected bits tie together processors that never run in one test.
func TestSameBitsOnEveryProcessor(t *testing.T) {
	rng, net := rand.New(rand.NewPCG(7, 0)), nn.New(thesisShape)
	fill(net.Params, rng, 0.125)
	q := make([]float32, thesisShape.Actions)
	evaluator(t, net).QValues(q, fill(make([]float32, thesisShape.Inputs), rng, 2))
	if got, want := fmt.Sprintf("%x", bits(q)), "[3e668b7c be804e7a bce975f0 3e9dbb43 3d77324e]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestWidestLayerDoesNotOverflow(t *testing.T) {
	net := nn.New(nn.Shape{Inputs: 4096, Actions: 1})
	ones, q := slices.Repeat([]float32{1}, 4096), []float32{0}
	copy(net.Params, ones)
	if evaluator(t, net).QValues(q, ones); abs(q[0]-4096) > 0.01 {
		t.Errorf("got %g, want 4096", q[0])
	}
}

func TestDivergedNetworkIsRefused(t *testing.T) {
	for _, weight := range []float64{math.NaN(), math.Inf(1), -2 * MaxParameter} {
		net := nn.New(nn.Shape{Inputs: 1, Actions: 1})
		net.Params[1] = float32(weight)
		if _, err := Quantize(net); err == nil {
			t.Errorf("took a weight of %g", weight)
		}
	}
}
