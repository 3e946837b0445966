package main

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const (
	imageFile = "tailor-image.tar"
	imageTag  = "latest"
	imageName = "localhost/tailor:" + imageTag
)

// writeImage writes an OCI archive that holds one image for every architecture.
func (r release) writeImage(binaries []binary) error {
	var index v1.ImageIndex = empty.Index
	for _, b := range binaries {
		image, err := r.image(b)
		if err != nil {
			return err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{
			Add: image, Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: b.arch}},
		})
	}
	return inScratch(func(dir string) error {
		top, err := layout.Write(dir, empty.Index)
		if err != nil {
			return err
		}
		names := map[string]string{"io.containerd.image.name": imageName, "org.opencontainers.image.ref.name": imageTag}
		if err := top.AppendIndex(index, layout.WithAnnotations(names)); err != nil {
			return err
		}
		return r.create(imageFile, func(out *os.File) error { return archive(out, dir, binaries[0].committed) })
	})
}

// image holds the binary and its licences, and nothing else.
func (r release) image(b binary) (v1.Image, error) {
	const licences = "share/doc/tailor/copyright"
	var contents bytes.Buffer
	err := inScratch(func(dir string) error {
		link := func(source, destination string) error {
			source, err := filepath.Abs(source)
			destination = filepath.Join(dir, destination)
			return errors.Join(err, os.MkdirAll(filepath.Dir(destination), 0o755), os.Symlink(source, destination))
		}
		if err := errors.Join(link(b.path, program), link(filepath.Join(r.tree, licences), path.Join("usr", licences))); err != nil {
			return err
		}
		return archive(&contents, dir, b.committed)
	})
	if err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(contents.Bytes())), nil }
	layer, err := tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	base, err = mutate.ConfigFile(base, &v1.ConfigFile{
		OS: "linux", Architecture: b.arch, Created: v1.Time{Time: b.committed}, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: []string{program}, Cmd: []string{"run"}, Env: []string{"PATH=" + path.Dir(program)},
			Labels: map[string]string{
				"org.opencontainers.image.title": name, "org.opencontainers.image.description": summary,
				"org.opencontainers.image.version": b.version, "org.opencontainers.image.licenses": licence,
			},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}

func inScratch(use func(dir string) error) error {
	dir, err := os.MkdirTemp("", "tailor-pack-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	return use(dir)
}

// archive writes a directory as a tar file that keeps nothing of this machine: no owner, time or umask.
// It follows links.
func archive(out io.Writer, dir string, modified time.Time) error {
	writer, tree := tar.NewWriter(out), os.DirFS(dir)
	err := fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		if entry.IsDir() {
			return writer.WriteHeader(&tar.Header{Name: name + "/", Mode: 0o755, ModTime: modified})
		}
		data, err := fs.ReadFile(tree, name)
		header := tar.Header{Name: name, Mode: 0o644, Size: int64(len(data)), ModTime: modified}
		if "/"+name == program {
			header.Mode = 0o755
		}
		if err = errors.Join(err, writer.WriteHeader(&header)); err == nil {
			_, err = writer.Write(data)
		}
		return err
	})
	return errors.Join(err, writer.Close())
}
