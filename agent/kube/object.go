package kube

import (
	"slices"
	"time"
)

// object is the part of a Pod that matters here.
type object struct {
	Metadata struct {
		reference
		ResourceVersion     string
		CreationTimestamp   time.Time
		Labels, Annotations map[string]string
	}
	Spec struct {
		Priority                   int
		Containers, InitContainers []containerSpec
	}
	Status struct {
		Phase, QOSClass                          string
		ContainerStatuses, InitContainerStatuses []containerStatus
	}
}

// reference identifies a pod.
type reference struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	UID       string `json:"uid"`
}

func (r reference) String() string { return r.Namespace + "/" + r.Name }

type containerSpec struct {
	Name  string
	Ports []struct {
		Name          string
		ContainerPort int
	}
	Resources struct{ Limits struct{ CPU string } }
}

type containerStatus struct {
	Name, ContainerID string
	State             struct{ Running *struct{} }
}

// containers includes the init containers, since a sidecar may be one.
func (o *object) containers() []containerSpec {
	return slices.Concat(o.Spec.Containers, o.Spec.InitContainers)
}
