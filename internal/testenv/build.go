package testenv

import (
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"testing"
)

// Build compiles one of this module's commands, such as tailor/cmd/tailor, and returns its path.
func Build(t testing.TB, command string) string {
	t.Helper()
	program := filepath.Join(t.TempDir(), path.Base(command))
	build := exec.Command(Program(t, "go"), "build", "-buildvcs=false", "-o", program, command)
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build %s: %v\n%s", command, err, output)
	}
	return program
}
