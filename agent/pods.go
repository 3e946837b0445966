package agent

import (
	"errors"

	"tailor/agent/config"
	"tailor/agent/kube"
)

// pods joins the config file with the pods of this Kubernetes node, if it asks for them.
type pods struct {
	file *config.Config
	node *kube.Node
}

// adopt takes a new config file. Only the first can name a node, so that a reload never loses the pods.
func (p *pods) adopt(a *agent, file *config.Config) (err error) {
	switch {
	case p.file != nil && nodeOf(p.file) != nodeOf(file):
		return errors.New("kubernetes: only its namespaces can change while the agent runs: restart the agent")
	case p.file == nil && file.Kubernetes != nil:
		p.node, err = kube.Watch(file.Kubernetes.Node, a.mounts, a.DryRun)
	}
	p.file = file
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

func (p *pods) close() {
	if p.node != nil {
		p.node.Close()
	}
}
