package resctrl

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	"github.com/intel/goresctrl/pkg/rdt"

	"tailor/agent/control"
)

// Groups are the resctrl groups of one claim. Apply is for the control step; the other methods are
// slow, and may run beside it.
type Groups struct {
	fs    *FS
	claim Claim
	// members holds batch and then the services that have a group.
	members []*member
	// Ungrouped names the last services, for which the hardware had no group left. They keep every way
	// and batch is still kept out of theirs, but they are not confined or monitored.
	Ungrouped []string

	mu      sync.Mutex // guards the members' schemata and masks, and what follows
	command []byte
	wanted  []uint64
}

// member is a service, or batch, and its group.
type member struct {
	name, class string
	schemata    *os.File
	masks       []uint64 // what the kernel holds for each domain; 0 if unknown

	group   rdt.CtrlGroup // guarded by library, as is traffic
	traffic traffic
}

// Create makes a group for batch and one for each service, all with every way and no threads. Store
// the claim first, for Restore. If not even batch can have a group the error is an *AbsentError.
func (f *FS) Create(claim Claim, services []string) (*Groups, error) {
	if err := claim.validate(); err != nil {
		return nil, err
	}
	lock, err := lockDirectory(f.Root)
	if err != nil {
		return nil, err
	}
	g, err := f.create(claim, services)
	lock.Close()
	if err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

func (f *FS) newGroups(claim Claim) *Groups {
	return &Groups{fs: f, claim: claim, wanted: make([]uint64, len(f.domains)), command: make([]byte, 0, os.Getpagesize())}
}

func (f *FS) create(claim Claim, services []string) (*Groups, error) {
	g := f.newGroups(claim)
	room, err := f.Room(claim)
	if err != nil {
		return g, err
	}
	if room < 1 {
		return g, &AbsentError{"other programs hold every resctrl group", "remove an unused directory from " + f.Root}
	}
	g.members = []*member{{name: "batch", class: "batch"}}
	grouped := min(len(services), room-1)
	for i, name := range services[:grouped] {
		g.members = append(g.members, &member{name: name, class: fmt.Sprintf("%d-%.64s", i, url.PathEscape(name))})
	}
	g.Ungrouped = services[grouped:]

	library.Lock()
	defer library.Unlock()
	if err := claim.initialize(); err != nil {
		return g, err
	}
	return g, g.makeGroups()
}

// makeGroups makes whichever groups are missing, and gives them all every way. The caller holds the
// directory lock and library.
func (g *Groups) makeGroups() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	rootSchemata, err := g.fs.read("schemata")
	if err != nil {
		return err
	}
	_, otherLimits, err := parseSchemata(rootSchemata)
	if err != nil {
		return err
	}
	for _, m := range g.members {
		m.masks = make([]uint64, len(g.fs.domains))
	}
	if err := g.configure(); err != nil {
		return g.fs.explain(fmt.Errorf("make resctrl groups in %s: %w", g.fs.Root, err))
	}
	for _, m := range g.members {
		group, found := rdt.GetClass(m.class)
		if !found {
			return fmt.Errorf("resctrl group %s was removed as soon as it was made", g.dir(m))
		}
		m.group = group
		m.schemata.Close()
		if m.schemata, err = os.OpenFile(filepath.Join(g.fs.Root, g.dir(m), "schemata"), os.O_WRONLY, 0); err != nil {
			return err
		}
		// Threads must not escape the root group's limits on bandwidth and L2 by joining ours.
		if err := g.write(m, []byte(otherLimits)); err != nil {
			return err
		}
		if err := g.setMasks(m, nil); err != nil {
			return err
		}
	}
	return nil
}

// configure has goresctrl make the groups. Its default of the whole cache could overlap a group that
// another owner has made exclusive, so they start inside the root group's ways.
func (g *Groups) configure() error {
	type object = map[string]any
	mask := func(d domain) string { return fmt.Sprintf("%#x", g.fs.allWays()<<d.shift) }
	first := g.fs.domains[0]
	ways, classes := object{rdt.CacheIdAll: mask(first)}, object{}
	for _, domain := range g.fs.domains {
		// Named only if need be, since goresctrl cannot parse an id above 127.
		if domain.shift != first.shift {
			ways[strconv.Itoa(domain.id)] = mask(domain)
		}
	}
	for _, m := range g.members {
		classes[m.class] = object{}
	}
	config, err := json.Marshal(object{"partitions": object{"tailor": object{"l3Allocation": ways, "classes": classes}}})
	if err != nil {
		return err
	}
	if err := rdt.SetResctrlGroupPrefix(string(g.claim)); err != nil {
		return err
	}
	return rdt.SetConfigFromData(config, true)
}

func (g *Groups) dir(m *member) string { return string(g.claim) + m.class }

// Apply puts a placement's masks in force, batch's first, with one write for each group that changes.
// A slot without masks has every way. Apply does not allocate.
//
// It does not wait for the directory lock. That protects owners who look for unused ways, and none of
// ours is ever unused, since the root group has them all.
func (g *Groups) Apply(p *control.Placement) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	var failures error
	for i, m := range g.members {
		slot := &p.Batch
		if i > 0 {
			slot = &p.Services[i-1]
		}
		if err := g.setMasks(m, slot.Masks); err != nil {
			failures = errors.Join(failures, err)
		}
	}
	return failures
}

func (g *Groups) setMasks(m *member, masks []uint64) error {
	all := g.fs.allWays()
	for i, domain := range g.fs.domains {
		switch {
		case len(masks) == 0 || masks[i] == all:
			g.wanted[i] = domain.whole
		case masks[i] == 0 || masks[i] > all:
			return fmt.Errorf("mask %#x for %s is not within the %d ways of cache %d", masks[i], m.name, g.fs.Cache.Ways, domain.id)
		default:
			g.wanted[i] = masks[i] << domain.shift
		}
	}
	if err := g.write(m, g.fs.appendChanges(g.command[:0], m.masks, g.wanted)); err != nil {
		return err
	}
	copy(m.masks, g.wanted)
	return nil
}

func (g *Groups) write(m *member, command []byte) error {
	if len(command) == 0 {
		return nil
	}
	if _, err := m.schemata.WriteAt(command, 0); err != nil {
		return g.fs.explain(fmt.Errorf("set %q for %s: %w", string(command), m.name, err))
	}
	return nil
}

// Check reads the masks back and returns the schemata files that another writer has changed or
// removed. The next Apply and Assign repair them.
func (g *Groups) Check() (changed []string, err error) {
	removed := false
	for _, m := range g.members {
		same, err := g.readBack(m)
		if errors.Is(err, fs.ErrNotExist) {
			removed = true
		} else if err != nil {
			return changed, err
		}
		if !same {
			changed = append(changed, filepath.Join(g.fs.Root, g.dir(m), "schemata"))
		}
	}
	if !removed {
		return changed, nil
	}
	lock, err := lockDirectory(g.fs.Root)
	if err != nil {
		return changed, err
	}
	defer lock.Close()
	library.Lock()
	defer library.Unlock()
	return changed, g.makeGroups()
}

func (g *Groups) readBack(m *member) (same bool, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	text, err := g.fs.read(g.dir(m), "schemata")
	if err != nil {
		return false, err
	}
	found, _, err := parseSchemata(text)
	if err != nil {
		return false, err
	}
	before := slices.Clone(m.masks)
	for _, resource := range g.fs.resources {
		for i, domain := range g.fs.domains {
			// A domain whose CPUs are all offline is not listed.
			if mask, online := found[resource][domain.id]; online && mask != m.masks[i] {
				m.masks[i] = 0
			}
		}
	}
	return slices.Equal(before, m.masks), nil
}

// Close removes the groups. No other call may be in progress, or follow.
func (g *Groups) Close() error {
	for _, m := range g.members {
		m.schemata.Close()
	}
	return Restore(g.claim)
}
