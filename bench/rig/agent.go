package rig

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// Object is a mapping in a config.
type Object = map[string]any

// AgentCommand returns a command that runs tailor with the given arguments and config, to which it
// adds a state directory of its own and no HTTP endpoint.
func (r *Rig) AgentCommand(ctx context.Context, config Object, args ...string) (*exec.Cmd, error) {
	dir, err := os.MkdirTemp(r.Dir, "agent")
	if err != nil {
		return nil, err
	}
	config["state_dir"], config["listen"] = dir, ""
	text, err := json.Marshal(config) // JSON is YAML too
	if err != nil {
		return nil, err
	}
	path := filepath.Join(dir, "tailor.yaml")
	command := exec.CommandContext(ctx, r.Tailor, append(args, "-c", path)...)
	// The user's TAILOR_ variables are meant for the real agent, and would override the file.
	command.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "TAILOR_") })
	return command, os.WriteFile(path, text, 0o600)
}
