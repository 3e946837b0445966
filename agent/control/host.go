package control

import (
	"tailor/agent/topology"
	"tailor/policy"
)

// Host is a machine under control: the live one or a simulated one.
type Host interface {
	// Observe fills in what happened since its last call: Elapsed, each service's Measurement,
	// IdleClass, BatchCPU, OtherCPU, Bandwidth and Disturbed. The controller owns the other fields.
	Observe(obs *policy.Observation) error
	// Apply puts a placement in force. It is called only when the placement has changed or the last
	// call failed, and must not keep p.
	Apply(p *Placement) error
}

// Plan is what stays fixed for the life of a Controller.
type Plan struct {
	// Topology holds the CPUs that may be handed out: online, and neither isolated nor reserved.
	Topology topology.Topology
	Cache    Cache
	Services []ServicePlan
	// BatchCPUs is where batch may run at all.
	BatchCPUs topology.CPUSet
	// BatchFloor is how many CPUs no service may use, so that batch always makes progress. At 0 the
	// services may take every CPU, and batch then overlaps one of them.
	BatchFloor int
}

// Cache describes L3 allocation. The zero value means that there is none.
type Cache struct {
	Ways    int
	MinWays int   // the narrowest mask that the hardware takes
	Domains []int // cache ids
}

// ServicePlan is one service that has a target.
type ServicePlan struct {
	Name      string
	Target    policy.Target
	Exclusive bool
	Priority  int
	// CPUs is the service's original set; it is never given any other.
	CPUs topology.CPUSet
	// Cores and Ways say which resources are managed for it.
	Cores, Ways bool
	// Min and Max bound its share. A zero in Max means no bound.
	Min, Max policy.Share
}

// Placement is an allocation turned into CPUs and cache masks.
type Placement struct {
	Services  []Slot // in the order of Plan.Services
	Batch     Slot
	BatchIdle bool
}

// Slot is where one group may run. Its CPUs are never empty, and each mask is one run of bits.
type Slot struct {
	CPUs  topology.CPUSet
	Masks []uint64 // in the order of Cache.Domains
}
