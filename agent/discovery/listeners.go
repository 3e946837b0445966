package discovery

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// A server opens its listeners early and shares them with its workers, so the first few of each are
// enough, and a look costs the same with 50,000 connections as with none.
const (
	processesToInspect   = 32
	descriptorsToInspect = 128
)

// Listeners is what the processes of a cgroup and its descendants listen on.
type Listeners struct {
	Processes int
	TCP, UDP  []uint16 // ports whose sockets belong to the cgroup
	// Foreign holds the TCP ports whose sockets were created in another cgroup, and so belong to it.
	Foreign []uint16
	Unix    []string
}

var errHidden = errors.New("there are processes outside this pid namespace: run tailor in the host's")

// Inspect finds what the cgroup at dir listens on.
func Inspect(dir string) (Listeners, error) {
	tree := readTree(dir)
	if len(tree.pids) == 0 && tree.hidesProcesses {
		return Listeners{}, errHidden
	}
	found := Listeners{Processes: len(tree.pids)}
	pids := tree.pids[:min(len(tree.pids), processesToInspect)]
	held := map[uint64]bool{}
	for _, pid := range pids {
		if err := addSockets(held, pid); err != nil && !gone(err) {
			return found, err
		}
	}
	err := eachNetwork(pids, func(pid int, sockets []listener) error {
		for _, socket := range sockets {
			_, own := tree.names[socket.cgroup]
			switch {
			case own && socket.udp:
				found.UDP = append(found.UDP, socket.port)
			case own:
				found.TCP = append(found.TCP, socket.port)
			case held[socket.inode] && !socket.udp:
				found.Foreign = append(found.Foreign, socket.port)
			}
		}
		paths, err := unixListeners(pid, held)
		found.Unix = append(found.Unix, paths...)
		return err
	})
	found.TCP, found.UDP, found.Foreign = distinct(found.TCP), distinct(found.UDP), distinct(found.Foreign)
	return found, err
}

// Servers returns the TCP ports of each cgroup at or below dir that has a listener, by the cgroup's
// name relative to dir. With an error, it also returns what it did find.
func Servers(dir string) (map[string][]uint16, error) {
	tree := readTree(dir)
	servers := map[string][]uint16{}
	err := eachNetwork(tree.pids, func(_ int, sockets []listener) error {
		for _, socket := range sockets {
			if name, inside := tree.names[socket.cgroup]; inside && !socket.udp {
				servers[name] = distinct(append(servers[name], socket.port))
			}
		}
		return nil
	})
	if tree.hidesProcesses {
		err = errors.Join(err, errHidden)
	}
	return servers, err
}

func distinct(ports []uint16) []uint16 {
	slices.Sort(ports)
	return slices.Compact(ports)
}

// gone reports whether an error comes of a process having ended.
func gone(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) }

// tree is a cgroup with its descendants.
type tree struct {
	names map[uint64]string // by cgroup id
	pids  []int

	hidesProcesses bool
}

func readTree(dir string) tree {
	t := tree{names: map[uint64]string{}}
	walk(dir, func(name string) {
		var status unix.Stat_t
		if unix.Stat(filepath.Join(dir, name), &status) == nil {
			t.names[status.Ino] = name
		}
		// This fails in a threaded cgroup, whose processes are listed above it.
		text, _ := os.ReadFile(filepath.Join(dir, name, "cgroup.procs"))
		for field := range strings.FieldsSeq(string(text)) {
			// A process outside our pid namespace is listed as 0.
			if pid, _ := strconv.Atoi(field); pid > 0 {
				t.pids = append(t.pids, pid)
			} else {
				t.hidesProcesses = true
			}
		}
	})
	return t
}

// eachNetwork visits each network namespace of the processes once, with one process that is in it.
func eachNetwork(pids []int, visit func(pid int, sockets []listener) error) error {
	var firstErr error
	note := func(err error) {
		if firstErr == nil && err != nil && !gone(err) {
			firstErr = err
		}
	}
	members := map[string]int{}
	for _, pid := range slices.Backward(pids) {
		namespace, err := os.Readlink(networkNamespace(pid))
		if note(err); err == nil {
			members[namespace] = pid
		}
	}
	for _, pid := range slices.Sorted(maps.Values(members)) {
		sockets, err := listenersBeside(pid)
		if note(err); err == nil {
			note(visit(pid, sockets))
		}
	}
	return firstErr
}

// addSockets notes the inodes of the sockets that a process holds.
func addSockets(inodes map[uint64]bool, pid int) error {
	dir, err := os.Open(fmt.Sprintf("/proc/%d/fd", pid))
	if err != nil {
		return err
	}
	defer dir.Close()
	descriptors, _ := dir.Readdirnames(descriptorsToInspect) // it may have none, or have ended
	for _, descriptor := range descriptors {
		target, _ := os.Readlink(filepath.Join(dir.Name(), descriptor))
		if number, isSocket := strings.CutPrefix(target, "socket:["); isSocket {
			inode, _ := strconv.ParseUint(strings.TrimSuffix(number, "]"), 10, 64)
			inodes[inode] = true
		}
	}
	return nil
}

func unixListeners(pid int, held map[uint64]bool) (paths []string, err error) {
	const acceptsConnections = 1 << 16
	view, err := procfs.NewFS(fmt.Sprintf("/proc/%d", pid))
	if err != nil {
		return nil, err
	}
	sockets, err := view.NetUNIX()
	if err != nil {
		return nil, err
	}
	for _, socket := range sockets.Rows {
		if socket.Flags&acceptsConnections != 0 && held[socket.Inode] {
			paths = append(paths, socket.Path)
		}
	}
	return paths, nil
}
