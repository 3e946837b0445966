package dqn

import (
	"math"

	"tailor/policy"
)

// Caution is how many times the price of a missed window is doubled. The network is trained over this
// whole range, and is told where in it to be.
const (
	LeastCaution = -3.0
	MostCaution  = 3.0
)

// caution is low until the service misses windows. It is higher where the spare CPUs that the service
// needs are a small part of the host, and so cost batch little.
func caution(hostCPUs int, demand, debt float64) float64 {
	const (
		usual, perMiss = -1.75, 2
		typicalHost    = 3 // in usual margins
	)
	roomy := max(math.Log2(float64(hostCPUs)/usualMargin(demand)/typicalHost), 0)
	return min(usual+perMiss*debt+roomy, MostCaution)
}

// usualMargin is about how many spare CPUs a service needs.
func usualMargin(demand float64) float64 { return demand/4 + 2*spread(demand) }

// foreboding is the debt for misses that have not happened yet. A window that is being missed counts at
// once, and for more. A confined service's tail counts as it comes close to the target.
func (h *history) foreboding(service *policy.Service) float64 {
	missing := h.recentLate / h.breakingPoint(service)
	closeness := min(h.slow.perRequest(sumOver+closeMark)/service.Target.Budget(), 1)
	return min(missing*missing, 2) + flag(service.Exclusive)*closeness/2
}
