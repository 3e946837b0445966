package main

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

var (
	//go:embed fetch.sh
	fetchScript string
	//go:embed init.sh
	initScript string
)

// fetch returns the directory that holds the guest's kernel and Debian files, downloaded once.
func (g *guest) fetch(ctx context.Context) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	cache = filepath.Join(cache, "tailor", "guest")
	recipe := slices.Concat([]string{g.arch, g.kernel, strings.Join(slices.Concat(modules, g.modules), " "), "busybox-static"}, g.packages)
	dir := filepath.Join(cache, fmt.Sprintf("%s-%.4x", g.name, sha256.Sum256(fmt.Append(nil, recipe, fetchScript))))
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	if err := os.MkdirAll(cache, 0o755); err != nil {
		return "", err
	}
	partial, err := os.MkdirTemp(cache, "partial-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(partial)
	if err := run(exec.CommandContext(ctx, "sh", append([]string{"-c", fetchScript, "fetch.sh", partial}, recipe...)...)); err != nil {
		return "", err
	}
	// Another run may have finished the same download first.
	if err := os.Rename(partial, dir); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	return dir, nil
}

// stage fills a directory with our part of the guest's files: tailor on the PATH, and below /src the
// example configurations and each package's test binary and data.
func (g *guest) stage(ctx context.Context, dir, script string) error {
	build := func(args ...string) error {
		flags := []string{"-ldflags=-s -w", "-tags=guest," + g.tag}
		cmd := exec.CommandContext(ctx, "go", slices.Insert(args, 1, flags...)...)
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS=linux", "GOARCH="+g.arch)
		return run(cmd)
	}
	if err := build("build", "-o", filepath.Join(dir, "usr/bin/tailor"), "./cmd/tailor"); err != nil {
		return err
	}
	data := []string{"configs"}
	for _, s := range g.suites {
		if err := build("test", "-c", "-vet=off", "-o", filepath.Join(dir, "src", s.pkg, "test"), "./"+s.pkg); err != nil {
			return err
		}
		data = append(data, filepath.Join(s.pkg, "testdata"))
	}
	for _, path := range data {
		if err := os.CopyFS(filepath.Join(dir, "src", path), os.DirFS(path)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if g.prepare != nil {
		if err := g.prepare(ctx, dir); err != nil {
			return err
		}
	}
	return errors.Join(
		os.WriteFile(filepath.Join(dir, "init"), []byte(initScript), 0o755),
		os.WriteFile(filepath.Join(dir, "run-tests"), []byte(script), 0o755),
	)
}

// archive writes an initramfs in which later trees lie over earlier ones.
func archive(ctx context.Context, path string, trees ...string) error {
	const pack = `out=$1; shift; for tree; do (cd "$tree" && find . | cpio -o -H newc -R 0:0 --quiet); done >"$out"`
	return run(exec.CommandContext(ctx, "sh", append([]string{"-ec", pack, "pack", path}, trees...)...))
}

// run shows a command's output only if it fails.
func run(cmd *exec.Cmd) error {
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", filepath.Base(cmd.Path), err, output)
	}
	return nil
}
