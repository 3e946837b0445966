package agent

import (
	"fmt"
	"slices"
)

// processes is what an exclusive service looked like a second ago.
type processes struct {
	pids     []int
	shrunken bool
	warned   bool
}

// watchRestarts warns of an exclusive service that starts inside a shrunken cpuset. Most runtimes size
// their thread pools once, from the CPUs that they see then.
func (l *loop) watchRestarts() {
	for _, s := range l.host.planned {
		if !s.exclusive {
			continue
		}
		before, pids, cpus := s.processes, l.host.cgroups.Processes(s.group), s.group.CPUs()
		slices.Sort(pids)
		survivors := 0
		for _, pid := range pids {
			if _, old := slices.BinarySearch(before.pids, pid); old {
				survivors++
			}
		}
		s.processes = processes{pids, cpus != s.group.Allowed, before.warned}
		// A new process beside old ones may be a restart under a supervisor, or just a fork: say it once.
		if !before.shrunken || survivors == len(pids) || survivors > 0 && before.warned {
			continue
		}
		s.processes.warned = true
		l.faults.note(restartFault, s.Name, fmt.Errorf("service %s started a process while it was confined to fewer than its %d CPUs, "+
			"and may have sized its thread pools to those: set their sizes explicitly (as with GOMAXPROCS), "+
			"or restart it between `tailor pause` and `tailor resume`", s.Name, s.group.Allowed.Count()))
	}
}
