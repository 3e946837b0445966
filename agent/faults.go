package agent

import (
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"
)

// faultKind is the label under which a failure is counted.
type faultKind string

const (
	applyFault      faultKind = "apply"   // a placement could not be written
	cgroupFault     faultKind = "cgroup"  // a cgroup is missing, or cannot be fully controlled
	configFault     faultKind = "config"  // a reload was refused
	controlFault    faultKind = "control" // control was given up, until the cause goes
	journalFault    faultKind = "journal"
	learnFault      faultKind = "learn" // a learned model could not be read or kept
	listenFault     faultKind = "listen"
	kubernetesFault faultKind = "kubernetes" // the API server cannot be reached
	starvedFault    faultKind = "starved"    // batch needed a turn
	policyFault     faultKind = "policy"
	restartFault    faultKind = "restart" // a service started inside a shrunken cpuset
	staleFault      faultKind = "stale"
	stuckFault      faultKind = "stuck"
	waysFault       faultKind = "ways"
	writerFault     faultKind = "writer" // another program wrote a file in tailor's charge
)

var faultKinds = []faultKind{
	applyFault, cgroupFault, configFault, controlFault, journalFault, kubernetesFault, learnFault, listenFault,
	policyFault, restartFault, staleFault, starvedFault, stuckFault, waysFault, writerFault,
}

const (
	// A failure stands for a little longer than it takes to be noticed again.
	standsFor = 2500 * time.Millisecond
	// One that returns within overAfter is the same failure, so that flapping cannot flood the log.
	overAfter = 2 * time.Minute
)

// faults logs and counts each failure once, however often it is noted. It is safe for concurrent use.
type faults struct {
	log    *slog.Logger
	mu     sync.Mutex
	recent map[faultKey]fault
	counts map[faultKind]uint64
}

type faultKey struct {
	kind    faultKind
	subject string
}

type fault struct {
	err  error
	seen time.Time
}

// note records err, if it is not nil, as a failure of subject.
func (f *faults) note(kind faultKind, subject string, err error) {
	if err != nil && f.record(faultKey{kind, subject}, err) {
		f.log.Warn(err.Error(), "failure", string(kind))
	}
}

func (f *faults) record(key faultKey, err error) (fresh bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.recent == nil {
		f.recent, f.counts = map[faultKey]fault{}, map[faultKind]uint64{}
	}
	if fresh = time.Since(f.recent[key].seen) > overAfter; fresh {
		f.counts[key.kind]++
		maps.DeleteFunc(f.recent, func(_ faultKey, old fault) bool { return time.Since(old.seen) > overAfter })
	}
	f.recent[key] = fault{err, time.Now()}
	return fresh
}

// forget makes the next failure of subject a new one.
func (f *faults) forget(kind faultKind, subject string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.recent, faultKey{kind, subject})
}

func (f *faults) summary() (standing []string, counts map[string]uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, fault := range f.recent {
		if time.Since(fault.seen) < standsFor {
			standing = append(standing, fault.err.Error())
		}
	}
	slices.Sort(standing)
	counts = map[string]uint64{}
	for _, kind := range faultKinds {
		counts[string(kind)] = f.counts[kind]
	}
	return standing, counts
}
