// Package contest runs every policy over one fixed suite of simulated hosts, and scores them against
// the best fixed allocation and the oracle.
package contest

import (
	"fmt"
	"hash/crc32"
	"time"

	"tailor/bench/scenario"
)

const (
	// runLength gives each run 100 windows, so that 99% QoS allows one miss.
	runLength = 200 * time.Second
	leastCPUs = 4
	// plantsPerTrace is how many random services follow each trace, each through another part of it.
	plantsPerTrace = 6
)

// The kinds of entry, besides the random families.
const (
	KindBuiltin = "built-in"
	KindTrace   = "trace"
)

// Entry is one scenario of the suite.
type Entry struct {
	Kind     string
	Scenario *scenario.Scenario
	Trace    uint32 // a checksum, since the name of a scenario does not tell which trace it follows
}

var draws = []struct {
	family scenario.Family
	count  int
}{{scenario.Ordinary, 115}, {scenario.Bimodal, 30}, {scenario.Spiky, 30}, {scenario.Crowded, 18}}

// Suite returns 200 scenarios, and more for each trace. Draw 0 is the published benchmark; tune against
// any other, so that it stays unseen.
func Suite(draw uint32, traces []scenario.Trace) ([]Entry, error) {
	var suite []Entry
	seed := func() uint64 { return uint64(draw)<<16 + uint64(len(suite)) }
	for _, d := range draws {
		for range d.count {
			suite = append(suite, Entry{Kind: string(d.family), Scenario: scenario.Random(d.family, seed(), leastCPUs, runLength)})
		}
	}
	for _, name := range scenario.Builtin() {
		s, err := scenario.Open(name)
		if err != nil {
			return nil, err
		}
		suite = append(suite, Entry{Kind: KindBuiltin, Scenario: s})
	}
	for i, trace := range traces {
		checksum := crc32.ChecksumIEEE(fmt.Append(nil, trace))
		for part := range plantsPerTrace {
			s := scenario.Random(scenario.Ordinary, seed(), leastCPUs, runLength)
			s.Name = fmt.Sprintf("trace-%d-part-%d", i+1, part+1)
			s.Follow(trace.Part(max(trace.Duration()-runLength, 0)*time.Duration(part)/(plantsPerTrace-1), runLength))
			suite = append(suite, Entry{KindTrace, s, checksum})
		}
	}
	return suite, nil
}
