package discovery

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"tailor/internal/cgroupfs"
	"tailor/internal/testenv"
)

var (
	dockerID = "4f1c9a" + strings.Repeat("0", 58)
	podID    = "4f1c77" + strings.Repeat("1", 58)
	crioID   = "99999999" + strings.Repeat("e", 56)
)

const fakeSystemctl = `#!/bin/sh
case $4 in
stopped.service) printf 'Slice=batch-night.slice\nId=stopped.service\n' ;;
alias.service) printf 'Slice=system.slice\nId=search.service\n' ;;
*) printf 'Slice=\nId=%s\n' "$4" ;;
esac
`

func fakeHierarchy(t *testing.T) cgroupfs.Mounts {
	t.Helper()
	root := t.TempDir()
	for _, cgroup := range []string{
		"system.slice/search.service",
		"system.slice/_cpu.service",
		"_io.slice/io-heavy.slice",
		"system.slice/system-getty.slice/getty@tty1.service",
		"system.slice/docker-" + dockerID + ".scope/system.slice/search.service",
		"kubepods/burstable/pod1/" + podID,
		"kubepods.slice/crio-" + crioID + ".scope",
		"kubepods.slice/crio-conmon-" + crioID + ".scope",
		"user.slice/user@1.service/app.slice/mail.service",
		"user.slice/user@1.service/app.slice/sync.service",
		"user.slice/user@2.service/app.slice/sync.service",
	} {
		if err := os.MkdirAll(filepath.Join(root, cgroup), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	tools := t.TempDir()
	if err := os.WriteFile(filepath.Join(tools, "systemctl"), []byte(fakeSystemctl), 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", tools)
	return cgroupfs.Mounts{Unified: root, CPUSet: root, CPU: root}
}

func TestResolve(t *testing.T) {
	mounts := fakeHierarchy(t)
	for name, want := range map[string]string{
		"/":                              ".",
		"system.slice/":                  "system.slice",
		mounts.Unified + "/system.slice": "system.slice",
		"search":                         "system.slice/search.service",
		"search.service":                 "system.slice/search.service",
		"alias":                          "system.slice/search.service",
		"cpu":                            "system.slice/_cpu.service",
		"getty@tty1":                     "system.slice/system-getty.slice/getty@tty1.service",
		"mail":                           "user.slice/user@1.service/app.slice/mail.service",
		"4f1c9a":                         "system.slice/docker-" + dockerID + ".scope",
		"containerd://" + podID:          "kubepods/burstable/pod1/" + podID,
		"99999999":                       "kubepods.slice/crio-" + crioID + ".scope",
	} {
		if got, err := Resolve(t.Context(), mounts, name); got != want || err != nil {
			t.Errorf("Resolve(%q) = %q, %v; want %q", name, got, err, want)
		}
	}
	for name, want := range map[string]string{
		"": "empty", "../etc": "leaves", "4f1c": "could mean", "sync": "could mean", "nothing": "is not a cgroup",
	} {
		if got, err := Resolve(t.Context(), mounts, name); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Resolve(%q) = %q, %v; want an error that says %q", name, got, err, want)
		}
	}
}

func TestUnit(t *testing.T) {
	mounts := fakeHierarchy(t)
	for name, want := range map[string]string{
		"search":         "system.slice/search.service",
		"a-b-c.slice":    "a.slice/a-b.slice/a-b-c.slice",
		"stopped":        "batch.slice/batch-night.slice/stopped.service",
		"io-heavy.slice": "_io.slice/io-heavy.slice",
		"alias":          "system.slice/search.service",
		"mail":           "", // a user's
		"unknown":        "",
		"../x.slice":     "",
	} {
		if got, err := Unit(t.Context(), mounts, name); got != want || (err != nil) != (want == "") {
			t.Errorf("Unit(%q) = %q, %v; want %q", name, got, err, want)
		}
	}
}

func TestResolvePID(t *testing.T) {
	group := testenv.Scratch(t)
	pid := startServer(t, group, "tcp")
	if got, err := Resolve(t.Context(), group.Mounts, strconv.Itoa(pid)); got != group.Name || err != nil {
		t.Errorf("got %q, %v; want %q", got, err, group.Name)
	}
}

// In a container, /proc and the mount may name cgroups from different roots.
func TestAProcessIsFoundWhereTheMountHasAnotherRoot(t *testing.T) {
	root := testenv.Scratch(t)
	pid := startServer(t, testenv.Child(t, root, "server"), "tcp")
	if got, err := OfProcess(cgroupfs.Mounts{Unified: root.Dir()}, pid); got != "server" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}
