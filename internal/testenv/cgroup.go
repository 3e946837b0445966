package testenv

import (
	"testing"

	"tailor/internal/cgroupfs"
)

// Scratch makes a cgroup that is emptied and removed when the test ends.
func Scratch(t testing.TB) *cgroupfs.Scratch {
	t.Helper()
	Root(t)
	scratch, err := cgroupfs.NewScratch("test")
	if err != nil {
		Unavailable(t, "needs a writable cgroup hierarchy: %v", err)
	}
	t.Cleanup(func() {
		if err := scratch.Remove(); err != nil {
			t.Error(err)
		}
	})
	return scratch
}

// Child makes a group below a scratch cgroup.
func Child(t testing.TB, parent *cgroupfs.Scratch, name string) *cgroupfs.Scratch {
	t.Helper()
	child, err := parent.Child(name)
	if err != nil {
		t.Fatal(err)
	}
	return child
}
