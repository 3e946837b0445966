package cgroup

import (
	"path/filepath"

	"tailor/agent/topology"
	"tailor/internal/cgroupfs"
)

// effective reads the CPUs that a cgroup has. They seldom change, so it parses only a list that is new.
type effective struct {
	list string
	cpus topology.CPUSet
}

// read returns the CPUs of a cgroup, or of its nearest ancestor that has a cpuset.
func (e *effective) read(mounts cgroupfs.Mounts, name string) (topology.CPUSet, error) {
	file := "cpuset.cpus.effective"
	if mounts.CPUSetV1() {
		file = "cpuset.effective_cpus"
	}
	list, err := readLine(filepath.Join(mounts.CPUSet, name, file))
	switch {
	case err != nil && !gone(err):
		return topology.CPUSet{}, err
	case list == "" && name == ".":
		return topology.Online(topology.Sysfs)
	case list == "":
		return e.read(mounts, filepath.Dir(name))
	case list != e.list:
		cpus, err := topology.ParseCPUs(list)
		if err != nil {
			return cpus, err
		}
		*e = effective{list, cpus}
	}
	return e.cpus, nil
}
