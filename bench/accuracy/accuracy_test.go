package accuracy

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"tailor/agent/monitor"
	"tailor/internal/testenv"
)

func openLab(t *testing.T, tailor string) *Lab {
	t.Helper()
	lab, err := Open(tailor)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := lab.Close(); err != nil {
			t.Error(err)
		}
	})
	return lab
}

// Only counts are checked, since they do not depend on how busy the machine is.
func TestProbeCountsTheRequestsOfRealServers(t *testing.T) {
	testenv.Scratch(t)
	tailor := testenv.Build(t, "tailor/cmd/tailor")
	t.Setenv("PATH", filepath.Dir(testenv.Build(t, "tailor/bench/grpcserver"))+":"+os.Getenv("PATH"))
	for _, c := range Cases {
		if c.Style == Opaque {
			continue
		}
		t.Run(c.Name, func(t *testing.T) {
			t.Parallel()
			lab := openLab(t, tailor)
			if err := lab.Check(c); err != nil {
				testenv.Unavailable(t, "%v", err)
			}
			err := lab.Compare(t.Context(), c, Levels[:1], 300*time.Millisecond, func(r Row) {
				// On a slow machine a request can land among the handshakes, so the two are added.
				if seen := r.Probe.Requests + r.Handshakes; r.Client.Answered != r.Client.Requests || seen < r.Client.Answered || seen > r.Client.Answered+r.Logins {
					t.Errorf("the probe counted %d; the client sent %d, got %d replies and logged in %d times", seen, r.Client.Requests, r.Client.Answered, r.Logins)
				}
			})
			if err != nil {
				t.Fatal(err)
			}
		})
	}
	for _, c := range Clients {
		t.Run(c.Name, func(t *testing.T) {
			t.Parallel()
			lab := openLab(t, tailor)
			if err := lab.CheckClient(c); err != nil {
				testenv.Unavailable(t, "%v", err)
			}
			// wrk leaves out the requests that are in flight when its time is up, which on a slow machine
			// can be a large share.
			const inFlight = 4
			count, err := lab.Count(t.Context(), c)
			if err != nil || !count.Agrees && count.Probe-count.Client > inFlight {
				t.Errorf("%+v, %v", count, err)
			}
		})
	}
}

func TestEachToleranceCanBeMissed(t *testing.T) {
	for name, c := range map[string]struct {
		style  Style
		change func(*Row)
		want   []string
	}{
		"agreement":          {Serial, func(r *Row) { r.Probe.Requests, r.Probe.P50, r.Probe.P99 = 1001, 51, 9701 }, nil},
		"just outside":       {Serial, func(r *Row) { r.Probe.Requests, r.Probe.P50, r.Probe.P99 = 998, 49, 10301 }, []string{"count", "p50", "p99"}},
		"counted handshakes": {Serial, func(r *Row) { r.Handshakes = 1 }, []string{"handshakes"}},
		"hidden overload":    {Opaque, func(r *Row) { r.Probe.P99, r.Probe.State = 100, monitor.OK }, []string{"p99", "looks healthy"}},
		"admitted doubt":     {Opaque, func(r *Row) { r.Probe.P99, r.Probe.Approximate = 100, true }, nil},
		"doubt is no excuse": {Streams, func(r *Row) { r.Probe.P99, r.Probe.Approximate = 8900, true }, []string{"p99"}},
	} {
		row := Row{Style: c.style, Probe: monitor.Summary{Requests: 1000, P50: 100, P99: 10_000, State: monitor.Late}}
		row.Client.Answered, row.Client.P50, row.Client.P99, row.Client.MissedWindows = 1000, 100, 10_000, 1
		c.change(&row)
		if got := row.judge(Levels[len(Levels)-1]); !slices.Equal(got, c.want) {
			t.Errorf("%s: missed %v, want %v", name, got, c.want)
		}
	}
}
