package testenv

import (
	"fmt"
	"os"
	"testing"
)

// guestVariable holds the name of the guest, and is set by bench/guest alone.
const guestVariable = "TAILOR_GUEST"

// Emulated reports whether the test runs in a guest of bench/guest, where all is many times slower.
func Emulated() bool { return os.Getenv(guestVariable) != "" }

// Guest must come first in a test that changes the whole machine. Such a test has a guest build tag,
// and fails if it is run on a real host.
func Guest(t testing.TB) {
	t.Helper()
	if !Emulated() {
		t.Fatal("this test changes the whole machine: run it with `go run ./bench/guest`")
	}
}

// SetOnline plugs or unplugs one of a guest's CPUs. It is online again when the test ends.
func SetOnline(t testing.TB, cpu int, online bool) {
	t.Helper()
	Guest(t)
	write := func(state string) {
		if err := os.WriteFile(fmt.Sprintf("/sys/devices/system/cpu/cpu%d/online", cpu), []byte(state), 0); err != nil {
			t.Fatal(err)
		}
	}
	if online {
		write("1")
		return
	}
	write("0")
	t.Cleanup(func() { write("1") })
}
