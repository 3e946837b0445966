//go:build guest_systemd

package discovery

import (
	"os"
	"os/exec"
	"reflect"
	"testing"

	"tailor/internal/cgroupfs"
	"tailor/internal/testenv"
)

func TestGuestUnitsAndSocketActivation(t *testing.T) {
	testenv.Guest(t)
	mounts, err := cgroupfs.Find()
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"echo.socket":  "[Socket]\nListenStream=127.0.0.1:7000\n",
		"echo.service": "[Unit]\nRequires=echo.socket\nAfter=echo.socket\n[Service]\nType=exec\nSlice=web-front.slice\nExecStart=/bin/sh -c 'sleep 3600'\n",
	} {
		if err := os.WriteFile("/run/systemd/system/"+name, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	systemctl := func(args ...string) {
		if output, err := exec.Command("systemctl", args...).CombinedOutput(); err != nil {
			t.Fatalf("systemctl %v: %v: %s", args, err, output)
		}
	}
	if err := os.Symlink("echo.service", "/run/systemd/system/alias.service"); err != nil {
		t.Fatal(err)
	}
	systemctl("daemon-reload")
	const want = "web.slice/web-front.slice/echo.service"
	if got, err := Unit(t.Context(), mounts, "echo"); got != want || err != nil {
		t.Errorf("the stopped unit is at %q, %v", got, err)
	}
	if got, err := Unit(t.Context(), mounts, "misspelt"); err == nil {
		t.Errorf("a unit that does not exist is at %q", got)
	}

	systemctl("start", "echo.service")
	defer systemctl("stop", "echo.service", "echo.socket")
	for _, name := range []string{"echo", "alias"} {
		if got, err := Resolve(t.Context(), mounts, name); got != want || err != nil {
			t.Errorf("the running unit %s is at %q, %v", name, got, err)
		}
	}
	listeners, err := Inspect(mounts.Unified + "/" + want)
	if err != nil || !reflect.DeepEqual(listeners.Foreign, []uint16{serverPort}) || listeners.TCP != nil {
		t.Errorf("its listeners are %+v, %v", listeners, err)
	}
}
