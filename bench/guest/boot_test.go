package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// The guests' script runs here on stand-ins for test binaries, to show that a guest can fail.
func TestVerdict(t *testing.T) {
	for name, c := range map[string]struct {
		first, command string
		pass           bool
	}{
		"all pass":         {`[ "$2" = "-test.run=it's|a b" ]`, "true", true},
		"a test fails":     {"exit 1", "", false},
		"a test is killed": {"kill -9 $$", "", false},
		"a command fails":  {"true", "false", false},
		"nothing matches":  {"echo testing: warning: no tests to run", "", false},
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			for pkg, body := range map[string]string{"first": c.first, "second": "true"} {
				if err := os.MkdirAll(filepath.Join(root, "src", pkg), 0o755); err != nil {
					t.Fatal(err)
				}
				if err := os.WriteFile(filepath.Join(root, "src", pkg, "test"), []byte("#!/bin/sh\n"+body), 0o755); err != nil {
					t.Fatal(err)
				}
			}
			g := guest{suites: []suite{{"first", "it's|a b"}, {"second", ""}}}
			rooted := strings.NewReplacer("/src", quote(root+"/src"), "/failed", quote(root+"/failed"), "stty", "true")
			console, err := exec.Command("sh", "-c", rooted.Replace(g.script(nil, c.command))).CombinedOutput()
			if err != nil || (verdict(string(console)) == nil) != c.pass {
				t.Errorf("%v, and the verdict %v on:\n%s", err, verdict(string(console)), console)
			}
		})
	}
}
