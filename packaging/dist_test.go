//go:build dist

package packaging

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"tailor/internal/testenv"
)

// installed is what every kind of installation has below its prefix.
var installed = []string{
	"bin/tailor", "lib/systemd/system/tailor.service", "lib/systemd/system/batch.slice", "share/man/man8/tailor.8.gz",
	"share/bash-completion/completions/tailor", "share/zsh/vendor-completions/_tailor", "share/fish/vendor_completions.d/tailor.fish",
	"share/tailor/tailor.yaml", "share/tailor/prometheus/alerts.yaml", "share/tailor/grafana/tailor.json",
	"share/doc/tailor/copyright", "share/doc/tailor/docs/getting-started.md",
}

// TestDist installs into scratch directories alone. The packages' scripts run in the systemd guest.
func TestDist(t *testing.T) {
	testenv.Root(t)
	for _, program := range []string{"git", "make", "dpkg-deb", "rpm", "rpm2archive", "skopeo", "mandoc"} {
		testenv.Program(t, program)
	}
	work := t.TempDir()
	// The files as they are, committed or not. Neither clone outlives its build.
	shell(t, `cd "$1"; git init -q --bare "$2/origin"
		commit() { git --git-dir "$work/origin" --work-tree . -c user.name=test -c user.email=test@localhost "$@"; }
		work=$2; commit add -A; commit commit -q --no-gpg-sign -m test; commit tag --no-sign v0.1.2
		cd "$work"; git clone -q "file://$work/origin" first
		GOFLAGS=-buildvcs=auto make -C first dist install DIST="$work/dist" PREFIX="$work/clone"
		umask 077; git clone -q "file://$work/origin" second
		GOFLAGS=-buildvcs=false TZ=Asia/Tokyo make -C second dist DIST="$work/again"
		rm -rf first second`, top, work)
	dist := filepath.Join(work, "dist")

	t.Run("reproducible", func(t *testing.T) {
		shell(t, `cd "$1/again"; sha256sum --check --strict ../dist/SHA256SUMS; cmp SHA256SUMS ../dist/SHA256SUMS`, work)
		if sums := read(t, filepath.Join(dist, "SHA256SUMS")); strings.Count(sums, " tailor") != 8 {
			t.Errorf("got\n%s", sums)
		}
	})
	for arch, names := range map[string]struct {
		rpm     string
		machine elf.Machine
	}{"amd64": {"x86_64", elf.EM_X86_64}, "arm64": {"aarch64", elf.EM_AARCH64}} {
		t.Run(arch, func(t *testing.T) {
			binary, root := filepath.Join(dist, "tailor-linux-"+arch), filepath.Join(work, arch)
			wantStatic(t, binary, names.machine)
			deb, rpm := fmt.Sprintf("tailor_0.1.2-1_%s.deb", arch), fmt.Sprintf("tailor-0.1.2-1.%s.rpm", names.rpm)
			shell(t, `cd "$1"; mkdir -p "$2/rpm" "$2/image"
				dpkg-deb -x "$3" "$2/deb"
				rpm --dbpath "$2/db" --checksig "$4"; rpm2archive - <"$4" | tar -xz -C "$2/rpm"
				diff -r "$2/deb" "$2/rpm"
				skopeo --insecure-policy --override-arch "$5" copy oci-archive:tailor-image.tar "dir:$2/layers"
				tar -xzf "$2/layers/$(ls -S "$2/layers" | head -n 1)" -C "$2/image"
				test -x "$2/image/usr/bin/tailor"
				for from in deb image; do cmp "$6" "$2/$from/usr/bin/tailor"; done`, dist, root, deb, rpm, arch, binary)
		})
	}
	for name, prefix := range map[string]string{"deb": runtime.GOARCH + "/deb/usr", "clone": "clone"} {
		t.Run(name, func(t *testing.T) {
			prefix := filepath.Join(work, prefix)
			for _, file := range installed {
				if info, err := os.Stat(filepath.Join(prefix, file)); err != nil || info.Size() == 0 || info.Mode()&0o066 != 0o044 {
					t.Errorf("%s: %v, %v", file, info, err)
				}
			}
			shell(t, `cd "$1"; bin/tailor --version | grep -x 'tailor version v0.1.2'
				mandoc -T lint -W error share/man/man8/tailor.8.gz
				grep -A 2 'cilium/ebpf, which' share/doc/tailor/copyright | grep MIT`, prefix)
			doesItsJob(t, filepath.Join(prefix, "bin/tailor"))
		})
	}
}

func wantStatic(t *testing.T, path string, machine elf.Machine) {
	file, err := elf.Open(path)
	must(t, err)
	defer file.Close()
	if dynamic := slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }); dynamic || file.Machine != machine {
		t.Errorf("%s is for %v, and dynamic: %v", path, file.Machine, dynamic)
	}
}
