package agent

import (
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"tailor/agent/config"
	"tailor/agent/discovery"
	"tailor/internal/cgroupfs"
)

// searchEvery is how often a unit that is not where it was expected is looked for elsewhere.
const searchEvery = 5 * time.Second

// units remembers where units are. Finding one means a search and perhaps a question to systemd, so
// after the first time that happens off the loop.
type units struct {
	mounts    cgroupfs.Mounts
	cgroups   sync.Map // by unit; "" for one that was never found
	searching atomic.Bool
	searched  time.Time
}

func (u *units) resolve(cfg *config.Config) (config.Cgroups, error) {
	var absent []string
	names, err := cfg.Resolve(func(unit string) string {
		if _, known := u.cgroups.LoadOrStore(unit, ""); !known {
			u.search(unit)
			u.searched = time.Now()
		}
		name, _ := u.cgroups.Load(unit)
		if !present(u.mounts, name.(string)) {
			absent = append(absent, unit)
		}
		return name.(string)
	})
	if len(absent) > 0 && time.Since(u.searched) > searchEvery && !u.searching.Swap(true) {
		u.searched = time.Now()
		go func() {
			defer u.searching.Store(false)
			for _, unit := range absent {
				u.search(unit)
			}
		}()
	}
	return names, err
}

// search keeps what it knew if it fails: a unit that has stopped is likely to come back where it was.
func (u *units) search(unit string) {
	if name, err := discovery.Unit(u.mounts, unit); err == nil {
		u.cgroups.Store(unit, name)
	}
}

func present(mounts cgroupfs.Mounts, name string) bool {
	_, err := os.Stat(filepath.Join(mounts.Unified, name))
	return name != "" && err == nil
}
