package cgroup

import (
	"path/filepath"
	"regexp"
	"strings"
)

// The owners that treat a failed write to a cgroup as fatal to what they were doing.
const (
	kubelet          = "the kubelet"
	containerRuntime = "a container runtime"
)

var (
	containerID = regexp.MustCompile(`[0-9a-f]{64}`)
	// podLevel matches the kubelet's groups for all pods, a QoS class and one pod, under either cgroup driver.
	podLevel = regexp.MustCompile(`^(kubepods|besteffort|burstable|pod[0-9a-f-]+|.*kubepods.*\.slice)$`)
)

// owner guesses from a cgroup's name which program manages it. The kernel does not say who wrote a file.
func owner(name string) string {
	switch {
	case strings.Contains(name, "kubepods"):
		return kubelet
	case containerID.MatchString(filepath.Base(name)):
		return containerRuntime
	case strings.HasSuffix(name, ".slice"), strings.HasSuffix(name, ".service"), strings.HasSuffix(name, ".scope"):
		return "systemd"
	}
	return "another program"
}

// toleratesIdle reports that a cgroup's owner carries on when the idle class makes a write to the weight fail.
func toleratesIdle(name string) bool {
	who := owner(name)
	return who != kubelet && who != containerRuntime
}

// aboveContainers reports that the kubelet starts containers below a cgroup, with CPUs of its own choosing.
func aboveContainers(name string) bool {
	return owner(name) == kubelet && podLevel.MatchString(filepath.Base(name))
}
