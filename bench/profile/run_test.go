package profile

import (
	"net"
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
	plan := Plan{
		Tailor: tailor, Command: []string{tailor, "bench", "serve", "--port", port, "--workers", "2"}, URL: "bench://127.0.0.1:" + port,
		Connections: 4, Length: 400 * time.Millisecond, Report: func(p Point) { points[p.Sweep] = append(points[p.Sweep], p) },
	}
	if _, err := Run(t.Context(), plan); err == nil || !strings.Contains(err.Error(), "a port of its own") {
		t.Fatalf("a port that is in use gave %v", err)
	}
	squatter.Close()
	profile, err := Run(t.Context(), plan)
	if err != nil {
		t.Fatal(err)
	}
	if len(points[Load]) != len(loads) || len(points[Cores]) == 0 || (profile.NoWays == "") == (len(points[Ways]) == 0) {
		t.Fatalf("%+v has %d, %d and %d points of load, cores and ways", profile, len(points[Load]), len(points[Cores]), len(points[Ways]))
	}
	if last := points[Load][len(loads)-1]; profile.Knee > last.Rate || profile.Target <= 0 || last.Kernel.Requests < last.Client.Answered {
		t.Errorf("%+v does not fit its last point %+v", profile, last)
	}
}
