// Command pack turns tailor's binaries into packages and an OCI image, for `make dist`. The same
// files always give the same bytes. It is a module of its own, so that tailor does not depend on its libraries.
package main

import (
	"debug/buildinfo"
	"flag"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	name    = "tailor"
	summary = "Keep services inside their latency targets and give batch work the rest"
	licence = "Apache-2.0"
	program = "/usr/bin/tailor"
)

func main() {
	log.SetFlags(0)
	var r release
	flag.StringVar(&r.out, "out", "", "the `directory` to write to")
	flag.StringVar(&r.tree, "tree", "", "the `directory` that holds what goes below /usr, beside the binary")
	flag.StringVar(&r.scripts, "scripts", "", "the `directory` of the scripts that package managers run")
	formats := flag.String("formats", "deb rpm image", "what to make")
	flag.Parse()
	if err := r.pack(strings.Fields(*formats), flag.Args()); err != nil {
		log.Fatal("pack: ", err)
	}
}

type release struct{ out, tree, scripts string }

func (r release) pack(formats, paths []string) error {
	var binaries []binary
	for _, path := range paths {
		b, err := inspect(path)
		if err != nil {
			return err
		}
		binaries = append(binaries, b)
	}
	var work errgroup.Group
	for _, format := range formats {
		if format == "image" {
			work.Go(func() error { return r.writeImage(binaries) })
			continue
		}
		for _, b := range binaries {
			work.Go(func() error { return r.writePackage(format, b) })
		}
	}
	return work.Wait()
}

// files lists the tree's files, in a fixed order.
func (r release) files() (names []string, err error) {
	err = fs.WalkDir(os.DirFS(r.tree), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			names = append(names, name)
		}
		return err
	})
	return names, err
}

func (r release) create(name string, fill func(*os.File) error) error {
	file, err := os.Create(filepath.Join(r.out, name))
	if err != nil {
		return err
	}
	defer file.Close()
	if err := fill(file); err != nil {
		return fmt.Errorf("write %s: %w", name, err)
	}
	return file.Close()
}

// binary is a build of tailor, as the Go toolchain has stamped it.
type binary struct {
	path, arch, version string
	committed           time.Time
}

func inspect(path string) (binary, error) {
	info, err := buildinfo.ReadFile(path)
	if err != nil {
		return binary{}, err
	}
	// A build outside a git checkout has neither a version nor a time.
	b := binary{path: path, version: "0.0.0", committed: time.Unix(1, 0).UTC()}
	if version, stamped := strings.CutPrefix(info.Main.Version, "v"); stamped {
		b.version = version
	}
	for _, setting := range info.Settings {
		switch setting.Key {
		case "GOARCH":
			b.arch = setting.Value
		case "vcs.time":
			b.committed, err = time.Parse(time.RFC3339, setting.Value)
		}
	}
	return b, err
}
