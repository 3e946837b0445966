package cgroup

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"tailor/agent/journal"
)

const idleFile = "cpu.idle"

// weightRules describes the file that holds a group's scheduling weight.
type weightRules struct{ file, lowest, standard string }

var (
	weightV1 = weightRules{"cpu.shares", "2", "1024"}
	weightV2 = weightRules{"cpu.weight", "1", "100"}
)

func (m *Manager) weightRules() weightRules {
	if m.mounts.CPUV1() {
		return weightV1
	}
	return weightV2
}

// class is the scheduling class and weight of one cgroup that holds nothing but batch.
type class struct {
	rules    weightRules
	idle     *knob // nil where only the weight is lowered
	weight   *knob
	original string // the owner's weight; the owner's cpu.idle is 0, or there would be nothing to do
	truce    truce
}

func (c *class) close() {
	c.weight.close()
	if c.idle != nil {
		c.idle.close()
	}
}

// entries puts cpu.idle first: the weight cannot be written while it is set, and clearing it resets the weight.
func (c *class) entries() (entries []journal.Entry) {
	if c.idle != nil {
		entries = append(entries, c.idle.entry(journal.Setting, "0"))
	}
	return append(entries, c.weight.entry(journal.Setting, c.original))
}

func (c *class) yielding() bool { return c.idle != nil && c.idle.held[0] == '1' }

// set makes the group yield to everything else, or gives it its own weight back.
func (c *class) set(yield bool) error {
	switch {
	case c.truce.active:
		return nil
	case c.idle == nil && yield:
		return c.weight.set(c.rules.lowest)
	case yield:
		return c.idle.set("1")
	case c.yielding():
		if err := c.idle.set("0"); err != nil {
			return err
		}
		if _, err := c.weight.reread(); err != nil {
			return err
		}
	}
	return c.weight.set(c.original)
}

// refresh reads the files back and returns those that another writer has changed.
func (c *class) refresh() (overwritten []*knob, err error) {
	if c.idle != nil {
		changed, err := c.idle.reread()
		if changed {
			overwritten = append(overwritten, c.idle)
		}
		if err != nil || c.yielding() {
			return overwritten, err
		}
	}
	changed, err := c.weight.reread()
	// After cpu.idle was cleared, the standard weight is the kernel's doing and not the owner's wish.
	if changed && (len(overwritten) == 0 || c.weight.value() != c.rules.standard) {
		c.original = c.weight.value()
		overwritten = append(overwritten, c.weight)
	}
	return overwritten, err
}

// branch returns the ancestor of batch, or batch itself, at which its path leaves that of service. The
// scheduler compares the two there, and nowhere else.
func branch(batch, service string) string {
	for {
		parent := filepath.Dir(batch)
		if parent == "." || strings.HasPrefix(service, parent+"/") {
			return batch
		}
		batch = parent
	}
}

// onlyBatch reports whether all that can run in a cgroup is batch.
func (m *Manager) onlyBatch(name string, batch []string) bool {
	if slices.Contains(batch, name) {
		return true
	}
	if !slices.ContainsFunc(batch, func(b string) bool { return strings.HasPrefix(b, name+"/") }) {
		return false
	}
	dir := filepath.Join(m.mounts.CPU, name)
	if hasOwnProcesses(dir) {
		return false
	}
	return !slices.ContainsFunc(subgroups(dir), func(child string) bool {
		return !m.onlyBatch(filepath.Join(name, child), batch)
	})
}

// chooseClasses returns the cgroups to demote, each with whether the idle class may be used there,
// and reports whether that makes all of batch yield to every service.
func (m *Manager) chooseClasses(services, batch []string, tolerated bool) (levels map[string]bool, complete bool) {
	levels, complete = map[string]bool{}, true
	services = slices.Clone(services)
	for i, name := range services {
		if m.strayed(name, m.mounts.CPU, &m.groups[name].inCPU) {
			services[i] = "." // it may be anywhere, so only the top level is sure to part batch from it
		}
	}
	for _, name := range batch {
		var branches []string
		for _, service := range services {
			branches = append(branches, branch(name, service))
		}
		slices.Sort(branches)
		for _, parting := range slices.Compact(branches) {
			level, idle := parting, tolerated
			switch {
			case !m.onlyBatch(level, batch):
				m.problem(name, "cannot use the idle class, because "+level+" holds other work too; it gets the lowest weight",
					"move it to a top-level group such as batch.slice")
				level, idle = name, false
			case idle && !toleratesIdle(level) && !m.alreadyIdle(level):
				m.problem(name, "cannot use the idle class, which makes "+owner(level)+"'s writes fail; it gets the lowest weight",
					"set idle_class: false to accept that")
				idle = false
			}
			if !m.canDemote(level) {
				complete = false
				continue
			}
			if m.strayed(name, m.mounts.CPU, &m.groups[name].inCPU) {
				m.problem(name, "has processes, but none of them is in its group under "+m.mounts.CPU+", so they do not yield to the services",
					joinRemedy(m.mounts.CPU, name))
				complete = false
			}
			levels[level] = levels[level] || idle
			complete = complete && (idle || level == parting && m.alreadyIdle(level))
		}
	}
	return levels, complete
}

// canDemote reports whether a cgroup has or can have the cpu controller, and notes the reason if not.
func (m *Manager) canDemote(name string) bool {
	var what, remedy string
	if dir := filepath.Join(m.mounts.CPU, name); !m.mounts.CPUV1() {
		what, remedy = m.obstacle("cpu", name)
	} else if !exists(dir) {
		what, remedy = "has no group under "+m.mounts.CPU, "make "+dir+" and start its processes there, or boot with cgroup v2 alone"
	}
	if what != "" {
		m.problem(name, what+", so it cannot be made to yield to the services", remedy)
	}
	return what == ""
}

// alreadyIdle reports that a cgroup's owner has put it in the idle class.
func (m *Manager) alreadyIdle(name string) bool {
	if c := m.classes[name]; c != nil && c.idle != nil {
		return false
	}
	return inIdleClass(filepath.Join(m.mounts.CPU, name))
}

func inIdleClass(dir string) bool {
	value, _ := readLine(filepath.Join(dir, idleFile))
	return value == "1"
}

func (m *Manager) syncClasses(services, batch []string, tolerated bool) (err error) {
	levels, complete := m.chooseClasses(services, batch, tolerated)
	for name, c := range m.classes {
		refreshErr := m.refreshClass(name, c)
		if idle, wanted := levels[name]; wanted && idle == (c.idle != nil) && !gone(refreshErr) && !m.alreadyIdle(name) {
			err = errors.Join(err, refreshErr)
			complete = complete && !c.truce.active
		} else {
			err = errors.Join(err, m.releaseClass(name))
		}
	}
	for name, idle := range levels {
		if m.classes[name] == nil && m.save != nil && !m.alreadyIdle(name) {
			err = errors.Join(err, m.acquireClass(name, idle))
			complete = complete && m.classes[name] != nil
		}
	}
	m.report.IdleClass = complete
	return err
}

func (m *Manager) refreshClass(name string, c *class) error {
	if m.alreadyIdle(name) {
		return nil
	}
	overwritten, err := c.refresh()
	m.unsaved = m.unsaved || len(overwritten) > 0
	m.dispute(name, &c.truce, len(overwritten) > 0, overwritten)
	return err
}

func (m *Manager) acquireClass(name string, idle bool) (err error) {
	if !m.mounts.CPUV1() {
		if granted, err := m.grant("cpu", name); !granted {
			return err
		}
	}
	dir := filepath.Join(m.mounts.CPU, name)
	c := &class{rules: m.weightRules()}
	if c.weight, err = openKnob(filepath.Join(dir, c.rules.file)); err != nil {
		return err
	}
	if idle {
		if c.idle, err = openKnob(filepath.Join(dir, idleFile)); err != nil {
			c.close()
			return err
		}
	}
	c.original, m.classes[name], m.unsaved = c.weight.value(), c, true
	return nil
}

func (m *Manager) releaseClass(name string) error {
	c := m.classes[name]
	if err := Restore(m.mounts, c.entries()); err != nil {
		return err
	}
	c.close()
	delete(m.classes, name)
	m.unsaved = true
	return nil
}

// SetYield puts batch in the idle class, or at the lowest weight where that is ruled out. With false
// it gives batch its own weight back.
func (m *Manager) SetYield(yield bool) (err error) {
	for _, c := range m.classes {
		err = errors.Join(err, c.set(yield))
	}
	return err
}
