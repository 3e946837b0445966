package cgroup

import (
	"testing"

	"tailor/internal/testenv"
)

func TestADisputeLeavesNoDescendantConfined(t *testing.T) {
	r := newRig(t)
	workers := testenv.Child(t, r.service, "workers")
	r.sync()
	for range 2 {
		r.confine(r.service, r.last)
		r.write(r.service.CPUSetFile(cpusFile), r.all.String())
		r.sync()
	}
	if !r.sync().Disputed {
		t.Fatal("there is no dispute")
	}
	r.confine(r.service, r.last)
	r.wantCPUs(workers, r.all)
}

func TestWritesToAChildDoNotStopAServiceFromGrowing(t *testing.T) {
	r := newRig(t)
	workers := testenv.Child(t, r.service, "workers")
	r.sync()
	r.write(workers.CPUSetFile(cpusFile), r.first.String())
	r.sync()
	r.write(workers.CPUSetFile(cpusFile), r.all.String())
	if r.sync().Disputed {
		t.Error("the whole service is given up")
	}
	r.confine(r.service, r.last)
	r.confine(r.service, r.all)
	r.wantCPUs(workers, r.all)
}
