package bpf

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

const (
	// MaxPorts is the most that Options.Ports, and Options.IgnorePorts, can hold.
	MaxPorts = len(socketsAttachment{}.Ports)

	defaultTarget  = 50 * time.Millisecond
	defaultCeiling = 2 * time.Minute
)

// Options says what to measure in one cgroup. The zero value measures everything, with no alarm.
type Options struct {
	// Target is the latency beyond which a request is late. The default is 50 ms.
	Target time.Duration
	// Percentile is the share of requests, such as 99, that should meet Target. Zero means no alarm.
	Percentile float64
	// Ceiling leaves out requests that take longer, such as long polls. The default is 2 minutes.
	// If it is set, a request is also not in flight once later ones have been answered on time.
	Ceiling time.Duration
	// Ports are the only local ports to measure, if there are any; IgnorePorts are left out.
	Ports, IgnorePorts []uint16
}

func (o Options) check() error {
	switch {
	case o.Target < 0 || o.Ceiling < 0:
		return errors.New("the target and the ceiling cannot be negative")
	case !(o.Percentile >= 0 && o.Percentile <= 100):
		return fmt.Errorf("percentile %v is not between 0 and 100", o.Percentile)
	case len(o.Ports) > MaxPorts || len(o.IgnorePorts) > MaxPorts:
		return fmt.Errorf("a list of ports can hold at most %d", MaxPorts)
	case slices.Contains(o.Ports, 0) || slices.Contains(o.IgnorePorts, 0):
		return errors.New("0 is not a port")
	}
	return nil
}

func (o Options) settings() socketsSettings {
	target, ceiling := uint64(cmp.Or(o.Target, defaultTarget)), uint64(cmp.Or(o.Ceiling, defaultCeiling))
	// A fine cell spans an eighth to a quarter of the target. The floor keeps its tick from wrapping
	// within nine years of uptime.
	fine := max(bits.Len64(target)-3, 18)
	coarse := max(bits.Len64(ceiling/uint64(coarseCells-2)), fine)
	settings := socketsSettings{Target: target, Ceiling: ceiling, FineShift: uint8(fine), CoarseShift: uint8(coarse)}
	if o.Percentile > 0 {
		settings.LateAllowed = minLateAllowed
	}
	return settings
}

// Probe measures the sockets that were created in one cgroup and its descendants. A socket below
// several probes is counted by the innermost alone.
type Probe struct {
	sockets *Sockets
	id      uint32
	cgroup  uint64
	links   []link.Link
	reader
}

// Attach starts measuring the cgroup v2 directory dir.
func (s *Sockets) Attach(dir string, options Options) (*Probe, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	probe, err := s.attach(dir, options)
	if err != nil {
		return nil, fmt.Errorf("measure the sockets of %s: %w", dir, err)
	}
	return probe, nil
}

func (s *Sockets) attach(dir string, options Options) (*Probe, error) {
	if s.closed {
		return nil, os.ErrClosed
	}
	if err := options.check(); err != nil {
		return nil, err
	}
	cgroup, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer cgroup.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(cgroup.Fd()), &stat); err != nil {
		return nil, err
	}
	probe, err := s.newProbe(stat.Ino, options)
	if err != nil {
		return nil, err
	}
	attachment := socketsAttachment{Id: probe.id, Depth: uint32(strings.Count(filepath.Clean(dir), "/"))}
	copy(attachment.Ports[:], options.Ports)
	copy(attachment.IgnoredPorts[:], options.IgnorePorts)
	if err := probe.start(cgroup, &attachment); err != nil {
		return nil, errors.Join(err, probe.detach())
	}
	return probe, nil
}

// newProbe takes slots in turn, which gives a program still running for a slot's last owner time to end.
func (s *Sockets) newProbe(cgroup uint64, options Options) (*Probe, error) {
	if slices.ContainsFunc(s.probes[:], func(p *Probe) bool { return p != nil && p.cgroup == cgroup }) {
		return nil, errors.New("it is being measured already")
	}
	if !slices.Contains(s.probes[:], nil) {
		return nil, fmt.Errorf("%d cgroups are being measured, which is the limit", MaxProbes)
	}
	for s.lastID++; s.probes[s.lastID%MaxProbes] != nil; {
		s.lastID++
	}
	slot := int(s.lastID % MaxProbes)
	settings := options.settings()
	settings.Id = s.lastID
	shards := s.shards[slot<<s.shardBits : (slot+1)<<s.shardBits]
	s.probes[slot] = &Probe{
		sockets: s, id: s.lastID, cgroup: cgroup,
		reader: newReader(shards, settings, options.Percentile, time.Since(s.boot)),
	}
	s.probes[slot].expectsPolls = options.Ceiling > 0
	return s.probes[slot], nil
}

func (p *Probe) start(cgroup *os.File, attachment *socketsAttachment) error {
	objects := &p.sockets.objects
	for hook, program := range map[ebpf.AttachType]*ebpf.Program{
		ebpf.AttachCGroupInetIngress: objects.TailorIngress,
		ebpf.AttachCGroupInetEgress:  objects.TailorEgress,
	} {
		// A link, unlike the older kind of attachment, ends with the process and displaces nothing.
		attached, err := link.AttachRawLink(link.RawLinkOptions{Target: int(cgroup.Fd()), Program: program, Attach: hook})
		switch {
		case errors.Is(err, unix.EBADF):
			return errors.New("it is not a cgroup v2 directory")
		case errors.Is(err, unix.EPERM):
			return fmt.Errorf("%w: another program is attached here or above, without BPF_F_ALLOW_MULTI: `bpftool cgroup tree` shows it", err)
		case err != nil:
			return err
		}
		p.links = append(p.links, attached)
	}
	if err := objects.Attachments.Update(p.cgroup, attachment, ebpf.UpdateExist); err != nil {
		return err
	}
	return objects.Generation.Set(p.id)
}

// Read replaces traffic with what happened since the last Read, or since Attach. It makes no system
// call and does not allocate. Only one goroutine may read a probe at a time, and none after Close.
func (p *Probe) Read(traffic *Traffic) { p.read(traffic, time.Since(p.sockets.boot)) }

// Close stops measuring. It is harmless if the cgroup is gone, or the probe is closed already.
func (p *Probe) Close() error {
	p.sockets.mu.Lock()
	defer p.sockets.mu.Unlock()
	if p.sockets.probes[p.id%MaxProbes] != p {
		return nil
	}
	return p.detach()
}

func (p *Probe) detach() (err error) {
	for i := range p.shards {
		atomic.StoreUint32(&p.shards[i].Settings.Id, 0)
	}
	for _, attached := range p.links {
		// Closing is not enough while a child that has yet to exec holds a copy of the descriptor.
		err = errors.Join(err, attached.Detach(), attached.Close())
	}
	p.sockets.probes[p.id%MaxProbes] = nil
	return err
}
