package agent

import (
	"fmt"
	"maps"
	"math/bits"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"tailor/agent/resctrl/resctrltest"
	"tailor/agent/topology"
)

// The cgroups are real, and resctrl is a model.
func TestWaysAreDividedRepairedAndNeverLeftBehind(t *testing.T) {
	r := newRig(t, shared)
	machine, err := topology.Discover(topology.Sysfs)
	r.must(err)
	caches := map[int]bool{}
	for _, cpu := range machine.Online {
		caches[cpu.Cache] = true
	}
	shape := resctrltest.Intel()
	shape.Domains = slices.Sorted(maps.Keys(caches))
	model := resctrltest.Mount(t, shape)
	domain := machine.Online[slices.IndexFunc(machine.Online, func(cpu topology.CPU) bool { return r.all.Has(cpu.ID) })].Cache

	r.populate(r.batch)
	job, err := strconv.Atoi(read(filepath.Join(r.batch.Dir(), "cgroup.procs")))
	r.must(err)
	divided := func() bool { return bits.OnesCount64(model.Masks(domain)[model.GroupOf(job)]) == shape.Ways-2 }
	noGroups := func() {
		t.Helper()
		if groups := model.Masks(domain); len(groups) != 1 {
			t.Fatalf("the groups are %v", groups)
		}
	}

	r.start()
	r.until("batch is kept out of two ways", divided)
	r.write(filepath.Join(model.Root, model.GroupOf(job), "schemata"), fmt.Sprintf("L3:%d=7ff\n", domain))
	r.until("the mask is repaired", divided)
	r.untilLogged("failure=writer")
	r.must(r.stop())
	noGroups()

	cmd, _ := r.victim("agent")
	r.until("batch is kept out of two ways", divided)
	r.kill(cmd)
	r.restore()
	noGroups()
}
