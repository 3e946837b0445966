package agent

import (
	"os"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"

	"tailor/internal/testenv"
)

func TestACgroupThatRefusesAProbeCostsTheOthersNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, exclusive)
	taken := testenv.Child(t, r.top, "taken")
	pass, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.CGroupSKB, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 1), asm.Return()}})
	r.must(err)
	defer pass.Close()
	dir, err := os.Open(taken.Dir())
	r.must(err)
	defer dir.Close()
	// Without flags, the kernel lets no second program join it.
	r.must(link.RawAttachProgram(link.RawAttachProgramOptions{Target: int(dir.Fd()), Program: pass, Attach: ebpf.AttachCGroupInetIngress}))

	r.configure(strings.Replace(exclusive, "services: [", "services: [{name: taken, cgroup: "+taken.Name+"}, ", 1))
	r.start()
	r.untilSplit()
	r.untilLogged("measure taken")

	r.must(link.RawDetachProgram(link.RawDetachProgramOptions{Target: int(dir.Fd()), Program: pass, Attach: ebpf.AttachCGroupInetIngress}))
	r.until("it is measured too", func() bool { return len(r.latest.Load().Services) == 2 })
}
