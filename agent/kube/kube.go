// Package kube adds the pods of one Kubernetes node to the agent's config: those that are annotated as
// services, and those that are labelled as batch.
//
// Goroutines follow the API server and send it events. Node.Extend joins what they last heard with the
// cgroups that exist now, and never waits for the server, so an outage changes nothing.
package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"tailor/agent/config"
	"tailor/bpf"
	"tailor/internal/cgroupfs"
)

// lostAfter is how many times a running container may not be found, as when it has only just ended.
const lostAfter = 10

// Node is the pods of one node. It is safe for concurrent use.
type Node struct {
	settings config.Node
	mounts   cgroupfs.Mounts
	client   *client
	stop     context.CancelFunc
	running  sync.WaitGroup
	untold   chan struct{} // ticks when there is an event to send

	mu                 sync.Mutex
	pods               map[string]*pod // by UID
	watchErr, eventErr error
}

// Watch starts to follow a node, without waiting for the API server. A dry run sends no events.
func Watch(settings config.Node, mounts cgroupfs.Mounts, dryRun bool) (*Node, error) {
	if settings.Name == "" {
		return nil, errors.New("kubernetes.node: it is missing: give this node's name, or set NODE_NAME")
	}
	c, err := newClient(settings)
	if err != nil {
		return nil, fmt.Errorf("kubernetes.%w", err)
	}
	ctx, stop := context.WithCancel(context.Background())
	n := &Node{settings: settings, mounts: mounts, client: c, stop: stop, untold: make(chan struct{}, 1), pods: map[string]*pod{}}
	n.running.Go(func() { n.follow(ctx) })
	if !dryRun {
		n.running.Go(func() { n.tell(ctx) })
	}
	return n, nil
}

// Close ends every request.
func (n *Node) Close() {
	n.stop()
	n.running.Wait()
}

// Extend returns a copy of a config with the pods that are running now, and with the CPUs that are some
// container's alone among the reserved ones. The problems are those that stand, by subject.
func (n *Node) Extend(file *config.Config) (_ *config.Config, problems map[string]error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	cfg := *file
	cfg.Services, cfg.Batch = slices.Clone(cfg.Services), slices.Clone(cfg.Batch)
	problems = map[string]error{}
	if n.watchErr != nil {
		problems["pods"] = fmt.Errorf("cannot follow the pods at %s, so those last seen stay in force: %w", n.client.server, n.watchErr)
	}
	if n.eventErr != nil {
		problems["events"] = fmt.Errorf("cannot send events to %s: %w", n.client.server, n.eventErr)
	}
	untold := false
	for _, p := range slices.SortedFunc(maps.Values(n.pods), precedence) {
		p.look(n.mounts)
		cfg.ReservedCPUs = cfg.ReservedCPUs.Union(p.ownCPUs())
		if p.cgroup == "" && p.misses >= lostAfter {
			problems["cgroups"] = fmt.Errorf("pod %s is running, but its containers are in neither %s nor %s under %s: "+
				"set kubernetes.cgroup_root to the kubelet's cgroupRoot, and mount the host's cgroups", p, p.places[0], p.places[1], n.mounts.Unified)
		}
		p.complaint = ""
		if err := cmp.Or(p.mistake, n.admit(p, &cfg)); err != nil {
			p.complaint, problems[p.UID] = err.Error(), fmt.Errorf("pod %s: %w", p, err)
		}
		untold = untold || p.untold()
	}
	if untold {
		select {
		case n.untold <- struct{}{}:
		default:
		}
	} else {
		n.eventErr = nil
	}
	return &cfg, problems
}

// precedence puts services before batch and old pods before new, so that a newcomer moves no service.
func precedence(a, b *pod) int {
	switch {
	case a.batch == b.batch:
		return cmp.Or(a.created.Compare(b.created), strings.Compare(a.Name, b.Name), strings.Compare(a.UID, b.UID))
	case a.batch:
		return 1
	}
	return -1
}

// admit adds a pod to a config as what it wishes to be, if it is running, or says why it may not be that.
func (n *Node) admit(p *pod, cfg *config.Config) error {
	allowed := slices.IndexFunc(cfg.Kubernetes.Namespaces, func(space config.Namespace) bool { return space.Name == p.Namespace })
	switch {
	case p.service != nil && allowed < 0:
		return fmt.Errorf("pods of namespace %s may not be services: have it added to kubernetes.namespaces in tailor's config", p.Namespace)
	case p.wish == (wish{}) || !p.ready(n.mounts):
		return nil
	case len(cfg.Services)+len(cfg.Batch) >= bpf.MaxProbes:
		return fmt.Errorf("tailor is at its limit of %d cgroups on this node: the pod is taken up when another has gone", bpf.MaxProbes)
	case p.batch && !p.ownCPUs().Empty():
		return errors.New("the kubelet has given this batch pod CPUs of its own, so it is left alone: ask for a fraction, or for less than the limit")
	case p.batch:
		cfg.Batch = append(cfg.Batch, config.Member{Cgroup: p.cgroup})
		return nil
	}
	s := *p.service
	s.Cgroup, s.SocketCgroup = p.cgroup, p.socketCgroup(n.mounts)
	// A service that cannot be measured is given all it may have, which one that keeps crashing must not be.
	if s.SocketCgroup == "" {
		return nil
	}
	if p.ownCPUs().Empty() {
		s.Namespace = cfg.Kubernetes.Namespaces[allowed]
		s.MaxCores = s.Namespace.MaxCores
	} else {
		s.Resources = []config.Resource{config.Ways}
	}
	cfg.Services = append(cfg.Services, s)
	return nil
}
