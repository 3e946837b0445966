//go:build guest_systemd

package agent

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"tailor/agent/config"
	"tailor/agent/topology"
	"tailor/internal/cgroupfs"
	"tailor/internal/testenv"
)

const systemdConfig = `
services: [{unit: web.service, isolation: exclusive, min_cores: 1, slo: {latency: 4ms}}]
batch: [{unit: batch.slice}]
policy: static
`

// An emulated start takes far longer than a real one, and a restart would hide what a kill leaves.
const systemdOverrides = `
[Service]
TimeoutSec=infinity
WatchdogSec=300
Restart=no
`

func TestGuestUnderSystemd(t *testing.T) {
	testenv.Guest(t)
	mounts, err := cgroupfs.Find()
	r := &rig{
		TB:      t,
		service: &cgroupfs.Scratch{Mounts: mounts, Name: "system.slice/web.service"},
		batch:   &cgroupfs.Scratch{Mounts: mounts, Name: "batch.slice"},
		all:     topology.CPUs(0, 1, 2, 3),
	}
	r.must(err)
	run := func(line string) string {
		t.Helper()
		output, err := exec.Command("sh", "-c", line).CombinedOutput()
		if err != nil {
			log, _ := exec.Command("journalctl", "--unit", "tailor").CombinedOutput()
			t.Fatalf("%s: %v\n%s\n%s", line, err, output, log)
		}
		return string(output)
	}
	unconfined := func(want topology.CPUSet) {
		t.Helper()
		for unit, want := range map[string]topology.CPUSet{"web": want, "job": r.all} {
			got := run("grep Cpus_allowed_list /proc/$(systemctl show --property MainPID --value " + unit + ")/status")
			if strings.Fields(got)[1] != want.String() {
				t.Fatalf("%s has %s, want %v", unit, got, want)
			}
		}
	}

	run("mkdir -p /etc/tailor /etc/systemd/system/tailor.service.d && cp ../configs/systemd/* /etc/systemd/system")
	r.write(config.DefaultPath, systemdConfig)
	r.write("/etc/systemd/system/tailor.service.d/guest.conf", systemdOverrides)
	const startWeb = "systemd-run --unit web sleep 1d"
	run("systemctl daemon-reload && " + startWeb + " && systemd-run --unit job --slice batch.slice sleep 1d")
	t.Cleanup(func() { run("systemctl stop tailor web job") })

	run("systemctl start tailor && tailor status")
	r.untilSplit()
	run("systemctl daemon-reload")
	r.untilSplit()
	run("systemctl stop web && " + startWeb)
	r.untilSplit()

	r.must(os.WriteFile(config.DefaultPath, []byte(strings.Replace(systemdConfig, "min_cores: 1", "min_cores: 2", 1)), 0o600))
	run("systemctl reload tailor")
	r.until("the reload takes effect", func() bool { return r.cpus(r.service).Count() == 2 })

	// The owner's writes succeed, are named, and are what tailor works within and gives back.
	run("systemctl set-property --runtime web AllowedCPUs=1-3")
	r.until("the service is confined again", func() bool {
		return r.cpus(r.service).Count() == 2 && r.cpus(r.service).Intersect(topology.CPUs(0)).Empty()
	})
	r.until("systemd is named", func() bool { return strings.Contains(run("journalctl --unit tailor"), `systemd wrote \"1-3\"`) })
	run("tailor pause")
	unconfined(topology.CPUs(1, 2, 3))
	run("tailor resume")
	r.until("control resumes", func() bool { return r.cpus(r.service).Count() == 2 })

	run("kill -9 $(systemctl show --property MainPID --value tailor)")
	r.until("the unit has failed", func() bool { return exec.Command("systemctl", "is-failed", "tailor").Run() == nil })
	unconfined(topology.CPUs(1, 2, 3))
	t.Log(run("journalctl --unit tailor"))
}
