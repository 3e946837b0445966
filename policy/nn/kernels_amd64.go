package nn

import "golang.org/x/sys/cpu"

const lanes = 8 // float32 values in a vector register

var vectorised = cpu.X86.HasAVX2 && cpu.X86.HasFMA

// vectorPart returns how many of n values the assembly takes, leaving the rest to its Go twin.
func vectorPart(n int) int {
	if !vectorised {
		return 0
	}
	return n - n%lanes
}

func keepWherePositive(values, gates []float32) {
	n := vectorPart(len(gates))
	if n > 0 {
		keepWherePositiveAVX2(values[:n], gates)
	}
	keepWherePositiveGo(values[n:], gates[n:])
}

func adamUpdate(params, gradient, mean, square []float32, f *adamFactors) {
	n := vectorPart(len(params))
	if n > 0 {
		adamUpdateAVX2(params[:n], gradient[:n], mean[:n], square[:n], f)
	}
	adamUpdateGo(params[n:], gradient[n:], mean[n:], square[n:], f)
}

//go:noescape
func keepWherePositiveAVX2(values, gates []float32)

//go:noescape
func adamUpdateAVX2(params, gradient, mean, square []float32, f *adamFactors)
