package profile

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/stat"

	"tailor/bench/loadgen"
)

// knee returns the point that lies farthest below the straight line from the first point to the last, on
// a plot of log p99 against load. The logarithm keeps the last point, whose queue grows for as long as the
// run lasts, from deciding the matter alone.
func knee(points []Point) Point {
	height := func(p Point) float64 { return math.Log(float64(p.Client.P99)) }
	points = slices.DeleteFunc(slices.Clone(points), func(p Point) bool { return p.Client.P99 == 0 }) // no request fell due
	if len(points) == 0 {
		return Point{}
	}
	first, last := points[0], points[len(points)-1]
	slope := (height(last) - height(first)) / (last.Rate - first.Rate)
	best, deepest := first, 0.0
	for _, p := range points {
		if depth := height(first) + slope*(p.Rate-first.Rate) - height(p); depth > deepest {
			best, deepest = p, depth
		}
	}
	return best
}

// roundUp keeps two significant digits.
func roundUp(latency loadgen.Micros) loadgen.Micros {
	unit := math.Pow(10, math.Floor(math.Log10(max(float64(latency), 10)))-1)
	return loadgen.Micros(math.Ceil(float64(latency)/unit) * unit)
}

// correlations compares each counter's total with the number of requests. A counter that was absent at
// any point, or never varied, is left out.
func correlations(points []Point) map[string]float64 {
	var requests []float64
	series := map[string][]float64{}
	for _, p := range points {
		requests = append(requests, float64(p.Client.Answered))
		series["cpu_time"] = append(series["cpu_time"], p.Kernel.CPU*p.Kernel.Seconds)
		series["run_queue_wait"] = append(series["run_queue_wait"], p.Kernel.Wait*p.Kernel.Seconds)
		for name, count := range p.Kernel.Counters {
			series[name] = append(series[name], count)
		}
	}
	result := map[string]float64{}
	for name, values := range series {
		if len(values) < len(points) {
			continue
		}
		if r := stat.Correlation(requests, values, nil); !math.IsNaN(r) {
			result[name] = r
		}
	}
	return result
}
