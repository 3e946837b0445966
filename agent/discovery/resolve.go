// Package discovery finds cgroups by the names that people know them by, and finds what they listen on.
// It only reads. Cgroups are named relative to the root of the v2 hierarchy, which is itself ".".
package discovery

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"

	"tailor/internal/cgroupfs"
)

var (
	unitSuffix = regexp.MustCompile(`\.(service|scope|slice|socket)$`)
	// Kubernetes prints an id after its runtime, as in containerd://4f1c…
	containerID = regexp.MustCompile(`^(?:[a-z-]+://)?([0-9a-f]{4,64})$`)
	// A container's cgroup is its id, bare or as docker-ID.scope, crio-ID.scope and the like.
	containerCgroup = regexp.MustCompile(`(?:^|[-:])([0-9a-f]{64})(?:\.scope)?$`)
)

// Resolve returns the existing cgroup that a name stands for. The name is tried as a cgroup, a pid,
// a container id or the start of one, and a systemd unit, in that order.
func Resolve(mounts cgroupfs.Mounts, name string) (string, error) {
	if name == "" {
		return "", errors.New("an empty name is no cgroup: write / for the whole host")
	}
	cgroup, err := mounts.Relative(name)
	if err != nil {
		return "", err
	}
	if info, err := os.Stat(filepath.Join(mounts.Unified, cgroup)); err == nil && info.IsDir() {
		return cgroup, nil
	}
	if pid, err := strconv.Atoi(name); err == nil {
		cgroup, err := OfProcess(pid)
		if cgroup == "." {
			return "", fmt.Errorf("process %d has no cgroup of its own: start it with `tailor watch -- COMMAND`, or watch / with --port", pid)
		}
		if !errors.Is(err, fs.ErrNotExist) {
			return cgroup, err
		}
	}
	var found []string
	if id := containerID.FindStringSubmatch(name); id != nil {
		found = search(mounts.Unified, func(base string) bool {
			full := containerCgroup.FindStringSubmatch(base)
			return full != nil && strings.HasPrefix(full[1], id[1]) && !strings.Contains(base, "-conmon-")
		})
	}
	if len(found) == 0 {
		found = runningUnits(mounts, name)
	}
	if len(found) == 0 {
		return "", fmt.Errorf("%q is not a cgroup under %s, a pid, a container id or a running unit: `tailor watch` lists what serves TCP", name, mounts.Unified)
	}
	return only(name, found)
}

// Unit returns the cgroup of a systemd unit or, if it is not running, the one that it will have.
// A name without a type is a service.
func Unit(mounts cgroupfs.Mounts, name string) (string, error) {
	if name == "" || strings.Contains(name, "/") {
		return "", fmt.Errorf("%q is not a unit name such as search.service", name)
	}
	unit := fullUnitName(name)
	if strings.HasSuffix(unit, ".slice") {
		return sliceCgroup(unit), nil
	}
	if found := runningUnits(mounts, unit); len(found) > 0 {
		return only(name, found)
	}
	output, err := exec.Command("systemctl", "show", "--property=Slice", "--value", "--", unit).Output()
	if err != nil {
		return "", fmt.Errorf("unit %s is not running, and systemctl cannot say where it would (%w): name its cgroup instead", unit, err)
	}
	slice := strings.TrimSpace(string(output))
	if slice == "" {
		return "", fmt.Errorf("systemd does not know the unit %s: check its name with `systemctl list-unit-files`", unit)
	}
	return filepath.Join(sliceCgroup(slice), unit), nil
}

func fullUnitName(name string) string {
	if unitSuffix.MatchString(name) {
		return name
	}
	return name + ".service"
}

// sliceCgroup follows systemd's rule that a-b.slice lies inside a.slice.
func sliceCgroup(slice string) string {
	if slice == "-.slice" {
		return "."
	}
	var path string
	for i, letter := range slice {
		if letter == '-' {
			path = filepath.Join(path, slice[:i]+".slice")
		}
	}
	return filepath.Join(path, slice)
}

// runningUnits prefers the host's own unit, which has only slices above it, to those of the same name
// that belong to a user or a container.
func runningUnits(mounts cgroupfs.Mounts, name string) []string {
	unit := fullUnitName(name)
	// systemd puts an underscore before a name that could be taken for a controller's file.
	found := search(mounts.Unified, func(base string) bool { return base == unit || base == "_"+unit })
	for _, cgroup := range found {
		above := strings.Split(filepath.Dir(cgroup), "/")
		if !slices.ContainsFunc(above, func(dir string) bool { return dir != "." && !strings.HasSuffix(dir, ".slice") }) {
			return []string{cgroup}
		}
	}
	return found
}

// OfProcess returns the cgroup that a process is in.
func OfProcess(pid int) (string, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return "", err
	}
	memberships, err := process.Cgroups()
	if err != nil {
		return "", err
	}
	for _, membership := range memberships {
		if membership.HierarchyID == 0 && !strings.HasPrefix(membership.Path, "/..") {
			return filepath.Join(".", membership.Path), nil
		}
	}
	return "", fmt.Errorf("process %d is outside this cgroup namespace: run tailor in the host's", pid)
}

func only(name string, found []string) (string, error) {
	if len(found) > 1 {
		return "", fmt.Errorf("%q could mean %s: name the cgroup", name, strings.Join(found, " or "))
	}
	return found[0], nil
}

// search returns the cgroups whose last element matches.
func search(root string, matches func(base string) bool) (found []string) {
	walk(root, func(cgroup string) {
		if matches(filepath.Base(cgroup)) {
			found = append(found, cgroup)
		}
	})
	return found
}

// walk visits a cgroup and its descendants, by their names relative to it. Cgroups come and go
// meanwhile, so one that cannot be read is passed over.
func walk(dir string, visit func(relative string)) {
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			visit(filepath.Join(".", strings.TrimPrefix(path, dir)))
		}
		return nil
	})
}
