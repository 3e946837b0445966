// Package config reads the agent's settings from a YAML file, TAILOR_ environment variables and flags,
// in rising order of precedence. A Config that Load returns is valid; every refusal names the key and
// a remedy.
package config

import (
	"slices"
	"time"

	"tailor/agent/topology"
	"tailor/policy"
)

// Where things are unless the user says otherwise.
const (
	DefaultPath     = "/etc/tailor/tailor.yaml"
	DefaultStateDir = "/var/lib/tailor"
	defaultListen   = "127.0.0.1:9477"
)

// Config is everything that the agent is told.
type Config struct {
	Services []Service `yaml:"services"`
	Batch    []Member  `yaml:"batch"`

	BatchFloor   int             `yaml:"batch_floor"`   // CPUs that no service may use
	ReservedCPUs topology.CPUSet `yaml:"reserved_cpus"` // never handed out
	IdleClass    bool            `yaml:"idle_class"`    // batch may be given cpu.idle

	Policy   string        `yaml:"policy"`
	Model    string        `yaml:"model"`    // empty for the embedded one
	Interval time.Duration `yaml:"interval"` // 0 for the policy's own
	Guard    bool          `yaml:"guard"`

	StateDir string `yaml:"state_dir"`
	Listen   string `yaml:"listen"` // empty for none
}

// Member names a cgroup, either directly or by its systemd unit.
type Member struct {
	Cgroup string `yaml:"cgroup"` // relative to the cgroup root, once loaded
	Unit   string `yaml:"unit"`
}

func (m Member) String() string { return m.Cgroup + m.Unit }

// Service is one service. Without an SLO it is only measured.
type Service struct {
	Name   string `yaml:"name"`
	Member `yaml:",squash"`
	SLO    *SLO `yaml:"slo"`

	Isolation Isolation  `yaml:"isolation"`
	Resources []Resource `yaml:"resources"`
	Priority  int        `yaml:"priority"`
	MinCores  int        `yaml:"min_cores"`
	MaxCores  int        `yaml:"max_cores"` // 0 for no bound
	MinWays   int        `yaml:"min_ways"`
	MaxWays   int        `yaml:"max_ways"` // 0 for no bound

	Ports       []uint16      `yaml:"ports"`
	IgnorePorts []uint16      `yaml:"ignore_ports"`
	Ceiling     time.Duration `yaml:"ceiling"`
	DPDKSocket  string        `yaml:"dpdk_socket"`
}

// SLO is a service's target: a latency at a percentile, or a packet loss.
type SLO struct {
	Percentile Percentile    `yaml:"percentile"`
	Latency    time.Duration `yaml:"latency"`
	MaxLoss    Fraction      `yaml:"max_loss"`
}

// Percentile is written as 99, 99% or p99.
type Percentile float64

// Fraction is written as 0.001 or 0.1%.
type Fraction float64

// Isolation says whether a service is confined to its share.
type Isolation string

// The kinds of isolation.
const (
	Shared    Isolation = "shared"
	Exclusive Isolation = "exclusive"
)

// Resource is something that tailor divides.
type Resource string

// The resources.
const (
	Cores Resource = "cores"
	Ways  Resource = "ways"
)

// Target returns the service's objective, which is zero if it is only measured.
func (s *Service) Target() policy.Target {
	if s.SLO == nil {
		return policy.Target{}
	}
	return policy.Target{Percentile: float64(s.SLO.Percentile), Latency: s.SLO.Latency, MaxLoss: float64(s.SLO.MaxLoss)}
}

// Manages reports whether a resource is divided for the service's sake.
func (s *Service) Manages(r Resource) bool { return s.SLO != nil && slices.Contains(s.Resources, r) }
