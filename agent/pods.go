package agent

import (
	"errors"

	"tailor/agent/config"
	"tailor/agent/kube"
	"tailor/internal/cgroupfs"
)

// pods joins the config file with the pods of this Kubernetes node, if it asks for them.
type pods struct {
	file *config.Config
	node *kube.Node
}

// adopt takes a new config file. Only the first can name a node, so that a reload never loses the pods.
func (p *pods) adopt(file *config.Config) error {
	if p.file != nil && nodeOf(p.file) != nodeOf(file) {
		return errors.New("kubernetes: only its namespaces can change while the agent runs: restart the agent")
	}
	p.file = file
	return nil
}

// watch starts to follow the node. It waits for the BPF programs, so as not to add to the memory that loading takes.
func (p *pods) watch(a *agent) (err error) {
	if p.file.Kubernetes != nil {
		p.node, err = kube.Watch(p.file.Kubernetes.Node, a.mounts, a.DryRun)
	}
	return err
}

func nodeOf(cfg *config.Config) config.Node {
	if cfg.Kubernetes == nil {
		return config.Node{}
	}
	return cfg.Kubernetes.Node
}

// config returns the file's, with the pods that are running now.
func (p *pods) config(a *agent) *config.Config {
	if p.node == nil {
		return p.file
	}
	cfg, problems := p.node.Extend(p.file)
	for subject, problem := range problems {
		a.faults.note(kubernetesFault, subject, problem)
	}
	return cfg
}

// ended reports that a service is a pod whose container has gone. It is dropped within a second, and
// until then must not pass for one that cannot be measured, which is given all that it may have.
func (s *service) ended(mounts cgroupfs.Mounts) bool {
	return s.SocketCgroup != "" && !present(mounts, s.SocketCgroup)
}

func (p *pods) close() {
	if p.node != nil {
		p.node.Close()
	}
}
