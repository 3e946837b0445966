//go:build !amd64

package nn

func keepWherePositive(values, gates []float32) { keepWherePositiveGo(values, gates) }

func adamUpdate(params, gradient, mean, square []float32, f *adamFactors) {
	adamUpdateGo(params, gradient, mean, square, f)
}
