package profile

import (
	"math"

	"gonum.org/v1/gonum/stat"

	"tailor/bench/loadgen"
)

// knee returns the load that lies farthest below the straight line from the first point to the last, on a
// plot of log p99 against load, and the highest p99 up to that load. The logarithm keeps the last point,
// whose queue grows for as long as the run lasts, from deciding the matter alone.
func knee(points []Point) (rate float64, p99 loadgen.Micros) {
	// Each point is raised to those before it, so that a lucky one is not taken for the knee.
	var rates []float64
	var p99s []loadgen.Micros
	for _, p := range points {
		if p99 = max(p99, p.Client.P99); p99 > 0 { // else no request has fallen due yet
			rates, p99s = append(rates, p.Rate), append(p99s, p99)
		}
	}
	if len(rates) == 0 {
		return 0, 0
	}
	rise := func(i int) float64 { return math.Log(float64(p99s[i] / p99s[0])) }
	last, best, deepest := len(rates)-1, 0, 0.0
	for i, rate := range rates {
		if depth := rise(last)*(rate-rates[0])/(rates[last]-rates[0]) - rise(i); depth > deepest {
			best, deepest = i, depth
		}
	}
	return rates[best], p99s[best]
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
