package profile

import (
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"tailor/internal/testenv"
)

func TestProfileOfARealServer(t *testing.T) {
	testenv.Scratch(t)
	tailor := testenv.Build(t, "tailor/cmd/tailor")
	squatter, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer squatter.Close()
	port := strconv.Itoa(squatter.Addr().(*net.TCPAddr).Port)
	points := map[Sweep][]Point{}
	// The server goes into the background, as a daemon does, and must still get its SIGTERM.
	farewell := filepath.Join(t.TempDir(), "farewell")
	daemon := []string{"sh", "-c", `(trap 'echo >"$2"' TERM; "$0" bench serve --port "$1" --workers 2) >/dev/null 2>&1 &`, tailor, port, farewell}
	plan := Plan{
		Tailor: tailor, Command: daemon, URL: "bench://127.0.0.1:" + port,
		Connections: 4, Length: 400 * time.Millisecond, Report: func(p Point) { points[p.Sweep] = append(points[p.Sweep], p) },
	}
	if _, err := Run(t.Context(), plan); err == nil || !strings.Contains(err.Error(), "a port of its own") {
		t.Fatalf("a port that is in use gave %v", err)
	}
	squatter.Close()
	failing := plan
	failing.Command = []string{"sh", "-c", "seq 100000; echo no licence; exit 1"}
	if _, err := Run(t.Context(), failing); err == nil || !strings.Contains(err.Error(), "no licence") || len(err.Error()) > 4096 {
		t.Fatalf("a server that fails gave %.5000v", err)
	}
	profile, err := Run(t.Context(), plan)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := os.Stat(farewell); err != nil {
		t.Errorf("the server could not save its work: %v", err)
	}
	if len(points[Load]) != len(loads) || len(points[Cores]) == 0 || (profile.NoWays == "") == (len(points[Ways]) == 0) {
		t.Fatalf("%+v has %d, %d and %d points of load, cores and ways", profile, len(points[Load]), len(points[Cores]), len(points[Ways]))
	}
	if last := points[Load][len(loads)-1]; profile.Knee > last.Rate || profile.Target <= 0 || last.Kernel.Requests < last.Client.Answered {
		t.Errorf("%+v does not fit its last point %+v", profile, last)
	}
}
