package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"tailor/internal/testenv"
)

func TestDoctorExitStatus(t *testing.T) {
	testenv.Root(t)
	dir := t.TempDir()
	for text, want := range map[string]struct {
		status int
		words  string
	}{
		"services: [{name: web, cgroup: nothing, slo: {latency: 4ms}}]": {0, "fix: check its name"},
		"services: [{name: web, cgroup: nothing, slo: {latency: 4}}]":   {1, "latency"},
	} {
		path := filepath.Join(dir, "tailor.yaml")
		if err := os.WriteFile(path, []byte(text+"\nlisten: ''\n"), 0o600); err != nil {
			t.Fatal(err)
		}
		var out strings.Builder
		status := execute(t.Context(), []string{"doctor", "-c", path, "--state-dir", dir}, &out, &out)
		if status != want.status || !strings.Contains(out.String(), want.words) {
			t.Errorf("%s: exit status %d, want %d and %q:\n%s", text, status, want.status, want.words, &out)
		}
	}
}
