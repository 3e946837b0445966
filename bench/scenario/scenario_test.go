package scenario

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestBuiltinScenariosOpen(t *testing.T) {
	for _, name := range Builtin() {
		if s, err := Open(name); err != nil || s.Name != name {
			t.Errorf("%s: %v", name, err)
		}
	}
	if _, err := Open("img_dnn"); err == nil || !strings.Contains(err.Error(), "img-dnn") {
		t.Errorf("a misspelt name must list the right ones: %v", err)
	}
}

const smallest = "host: {cores: 4}\nservices:\n  - {slo: {latency: 4 MS}, load: {peak: 100}, work: {cpu: 1ms}}\n"

func TestMistakesNameTheirKey(t *testing.T) {
	if s, err := parse([]byte(smallest)); err != nil || s.Services[0].Target().Latency != 4*time.Millisecond {
		t.Fatal(err)
	}
	for _, c := range []struct{ old, new, want string }{
		{"cores: 4", "cores: 0", "host.cores"},
		{"cores: 4", "cores: 4, thraeds: 2", "thraeds"},
		{"cores: 4", "cores: 1000, threads: 2", "threads"},
		{"4 MS", "4", "no unit"},
		{"peak: 100", "peak: .nan", "peak"},
		{"peak: 100", "peak: 100, low: 200", "load.low"},
		{"peak: 100", "peak: 100, shape: square", "load.shape"},
		{"latency: 4 MS", "max_loss: 1%", "ring"},
		{", work: {cpu: 1ms}", "", "work.cpu"},
	} {
		if _, err := parse([]byte(strings.Replace(smallest, c.old, c.new, 1))); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("with %q: %v, want a mention of %s", c.new, err, c.want)
		}
	}
}

func TestRandomScenariosAreValidAndStayWithinTheirLoad(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		seed := rapid.Uint64().Draw(t, "seed")
		s := Random(rapid.SampledFrom([]Family{Ordinary, Bimodal, Spiky, Crowded, Contested, Stalling}).Draw(t, "family"), seed, 4, time.Minute)
		if err := s.check(); err != nil || s.Host.CPUs() < 4 {
			t.Fatalf("%d CPUs: %v", s.Host.CPUs(), err)
		}
		load := s.Services[0].Load
		segments := load.Segments(s.Duration, rand.New(rand.NewPCG(seed, 0)))
		for _, segment := range segments {
			if segment.Rate < load.Low || segment.Rate > load.Peak*(1+1e-9) {
				t.Fatalf("rate %g in %+v", segment.Rate, load)
			}
		}
		if end := segments[len(segments)-1].End; end != s.Duration {
			t.Fatalf("the load ends at %v", end)
		}
	})
}

func TestTracesAsPeopleSaveThem(t *testing.T) {
	want := Trace{{100, time.Second}, {250.5, 2 * time.Second}}
	for _, text := range []string{
		"100\n250.5", "100\r\n250.5\r\n\r\n", "100\r250.5\r", "# load\n\n 100 # quiet\n2.505e2\n", "Monday, web\n\nrps\n100\n250.5\n",
		"rate,seconds\n100,1\n250.5, 1\n", "\"rate\";\"seconds\"\n\"100\";\"1\"\n250.5;1;\n;;\n", "100\t1\n250.5\t1\n",
	} {
		if got, err := parseTrace(text); err != nil || !slices.Equal(got, want) {
			t.Errorf("%q: %v, %v", text, got, err)
		}
	}
	for text, want := range map[string]string{
		"":                     "no rate",
		"0\n0\n":               "no rate",
		"100\n-5\n":            "line 2",
		"100\nNaN\n":           "line 2",
		"100\nfast\n":          "line 2",
		"900\n1,200\n":         "comma",
		"rate\n1,200\n":        "comma",
		"1,5;2\n":              "1,5",
		"100\n#DIV/0!\n":       "line 2",
		"#N/A\n100\n":          "line 1",
		"rate,seconds\n100,\n": "line 2",
		"100,0\n":              "must last",
		"time,rps\n1,100\n":    "first column",
	} {
		if _, err := parseTrace(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v, want a mention of %q", text, err, want)
		}
	}
}

func TestATraceIsScaledToThePeak(t *testing.T) {
	s, _ := parse([]byte(smallest))
	s.Follow(Trace{{1, time.Second}, {2, 3 * time.Second}, {4, 9 * time.Second}}.Part(2*time.Second, 3*time.Second))
	want := []Segment{{50, time.Second}, {100, 3 * time.Second}}
	if got := s.Services[0].Load.Segments(s.Duration, nil); !slices.Equal(got, want) || s.Duration != 3*time.Second {
		t.Errorf("%v over %v, want %v", got, s.Duration, want)
	}
}

func FuzzTrace(f *testing.F) {
	f.Add("rate,seconds\n100,2\n")
	f.Fuzz(func(t *testing.T, text string) {
		trace, _ := parseTrace(text)
		var end time.Duration
		for _, segment := range trace.scaled(100) {
			if math.IsNaN(segment.Rate) || segment.Rate < 0 || segment.Rate > 100 || segment.End <= end {
				t.Fatalf("%v after %v", segment, end)
			}
			end = segment.End
		}
	})
}

func FuzzScenario(f *testing.F) {
	f.Add(smallest)
	f.Fuzz(func(t *testing.T, text string) {
		if s, err := parse([]byte(text)); err == nil && (len(s.Host.Topology()) == 0 || s.Services[0].Target().Budget() <= 0) {
			t.Fatalf("accepted %+v", s)
		}
	})
}
