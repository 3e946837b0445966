package workload

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// job is a kind of batch work. A unit of it takes some tens of microseconds.
type job struct {
	bytes int // shared out among the workers
	unit  func(memory WorkingSet, state uint64) uint64
}

var jobs = map[string]job{
	"cpu":    {unit: compute},
	"cache":  {unit: scatter, bytes: 32 << 20},
	"memory": {unit: stream, bytes: 256 << 20},
}

//go:noinline
func compute(_ WorkingSet, state uint64) uint64 { return mix(state, 1<<15) }

// scatter dirties lines at random, in about as much memory as a last-level cache holds.
func scatter(memory WorkingSet, state uint64) uint64 {
	for range 1 << 13 {
		state = mix(state, 1)
		memory.pick(state).value++
	}
	return state
}

// stream dirties lines in order, in far more memory than any cache holds.
func stream(memory WorkingSet, at uint64) uint64 {
	for range 1 << 13 {
		if at++; at >= uint64(len(memory)) {
			at = 0
		}
		memory[at].value++
	}
	return at
}

// BatchKinds lists the kinds of batch job.
func BatchKinds() []string { return slices.Sorted(maps.Keys(jobs)) }

// CheckBatchKind refuses a kind that BatchKinds does not list.
func CheckBatchKind(kind string) error {
	if _, known := jobs[kind]; !known {
		return fmt.Errorf("no batch job is called %q: choose from %s", kind, strings.Join(BatchKinds(), ", "))
	}
	return nil
}

// BatchProgress is the work that a batch job has done since it began.
type BatchProgress struct {
	Total   bool    `json:"total,omitempty"` // set on the last report
	Seconds float64 `json:"seconds"`
	Work    uint64  `json:"work"` // in units that compare only within a kind
}

// Batch is a job that uses all the CPU time it can get.
type Batch struct {
	Kind    string
	Workers int
	Every   time.Duration // between reports
}

// Run works until ctx ends. It reports when its memory is ready, at every interval and at the end.
func (b Batch) Run(ctx context.Context, report func(BatchProgress)) error {
	if err := CheckBatchKind(b.Kind); err != nil {
		return err
	}
	kind := jobs[b.Kind]
	if b.Workers < 1 || b.Every <= 0 {
		return errors.New("a batch job needs at least 1 worker and an interval above 0")
	}
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(b.Workers + 1))
	var work atomic.Uint64
	var ready, workers sync.WaitGroup
	ready.Add(b.Workers)
	for range b.Workers {
		workers.Go(func() {
			memory := NewWorkingSet(kind.bytes / b.Workers)
			ready.Done()
			for state := uint64(0); ctx.Err() == nil; work.Add(1) {
				state = kind.unit(memory, state)
			}
		})
	}
	defer workers.Wait()
	ready.Wait()
	start, before := time.Now(), work.Load()
	for ticks := time.Tick(b.Every); ; {
		progress := BatchProgress{Total: ctx.Err() != nil, Seconds: time.Since(start).Seconds(), Work: work.Load() - before}
		if report(progress); progress.Total {
			return nil
		}
		select {
		case <-ticks:
		case <-ctx.Done():
		}
	}
}
