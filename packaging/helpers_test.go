// Package packaging tests what is shipped, as its users meet it: packages, units, alerts, the
// dashboard and the manual.
package packaging

import (
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"
)

// top is the top of the checkout.
const top = ".."

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return strings.TrimSpace(string(text))
}

// shell runs a script that must succeed, with args as $1 and so on, and returns its output.
func shell(t *testing.T, script string, args ...string) string {
	t.Helper()
	var complaints strings.Builder
	command := exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...)
	command.Stderr = &complaints
	output, err := command.Output()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s%s", script, args, err, output, &complaints)
	}
	return strings.TrimSpace(string(output))
}

// until waits for check to pass.
func until(t *testing.T, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(200 * time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}
