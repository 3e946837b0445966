package monitor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"tailor/agent/discovery"
)

// longestLookGap is how often the listeners of a service that stays silent are looked at.
const longestLookGap = time.Minute

// keepUp does the work that is too slow for a control step.
func (m *Monitor) keepUp() {
	// The first round comes early, so that the first summary can say why it is empty.
	timer := time.NewTimer(upkeepInterval / 2)
	defer timer.Stop()
	for failed := false; ; timer.Reset(upkeepInterval) {
		select {
		case <-m.closing:
			return
		case <-timer.C:
		}
		err := m.counters.Mend()
		if err != nil && !failed {
			m.log.Warn("the counters are incomplete", "error", err)
		}
		failed = err != nil
		m.tendGroups()
	}
}

func (m *Monitor) tendGroups() {
	// Looking at listeners takes about a millisecond, so a round with many services looks at a few.
	const looksPerRound = 4
	m.changing.Lock()
	defer m.changing.Unlock()
	looks := 0
	for _, g := range m.snapshot() {
		err := g.follow()
		if err != nil && !g.failed {
			m.log.Warn("cannot measure a cgroup; trying every second", "name", g.spec.Name, "error", err)
		}
		g.failed = err != nil
		if looks < looksPerRound && g.lookIfDue() {
			looks++
		}
	}
}

// lookSchedule spaces out the looks at a service's listeners: once when it is first heard, and then
// only while it is silent, ever more rarely.
type lookSchedule struct {
	at      time.Time
	gap     time.Duration
	settled bool // traffic would not contradict the last look
	failed  bool // the last look did, and that has been logged
}

func (g *Group) lookIfDue() bool {
	if g.id == 0 || g.spec.CountersOnly || g.poller != nil {
		return false
	}
	g.mu.Lock()
	silent := time.Since(g.heardAt) > upkeepInterval
	g.mu.Unlock()
	if silent && time.Since(g.look.at) < g.look.gap || !silent && g.look.settled {
		return false
	}

	listeners, err := discovery.Inspect(g.spec.socketDir())
	view := g.spec.visibility(listeners)
	if err != nil {
		if !g.look.failed {
			g.monitor.log.Info("cannot list a service's sockets, to say whether any are out of sight", "name", g.spec.Name, "error", err)
		}
		view = visibility{}
	}
	g.look = lookSchedule{
		at: time.Now(), gap: min(max(2*g.look.gap, upkeepInterval/2), longestLookGap), settled: !silent || view.blind == "",
		failed: err != nil,
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.view = view
	return true
}

// visibility says which of a service's traffic the socket programs cannot see.
type visibility struct {
	hidden string // names the listeners that are out of sight, if any
	blind  string // says why no listener is in sight, if none is
}

// Unseen says why some or all of a cgroup's traffic would not be seen, or returns "".
func (s *Spec) Unseen() (string, error) {
	listeners, err := discovery.Inspect(s.socketDir())
	view := s.visibility(listeners)
	return cmp.Or(view.hidden, view.blind), err
}

func (s *Spec) visibility(l discovery.Listeners) (view visibility) {
	unwanted := func(port uint16) bool {
		return slices.Contains(s.IgnorePorts, port) || len(s.Ports) > 0 && !slices.Contains(s.Ports, port)
	}
	wanted := func(ports []uint16) []uint16 { return slices.DeleteFunc(slices.Clone(ports), unwanted) }

	var hidden []string
	if foreign := wanted(l.Foreign); len(foreign) > 0 {
		hidden = append(hidden, fmt.Sprintf("its listener on port %s belongs to another cgroup (socket activation, "+
			"or a move after listen): watch the cgroup that opened it", PortList(foreign)))
	}
	if len(l.Unix) > 0 {
		hidden = append(hidden, fmt.Sprintf("requests on its Unix socket %q cannot be seen", l.Unix[0]))
	}
	view.hidden = strings.Join(hidden, "; ")

	switch {
	case len(wanted(l.TCP))+len(wanted(l.UDP)) > 0:
	case l.Processes == 0:
		view.blind = "no process runs in it"
	case len(l.TCP) > 0:
		view.blind = fmt.Sprintf("it listens only on port %s, which is left out", PortList(l.TCP))
	default:
		view.blind = "it has no TCP or UDP listener"
	}
	return view
}

// PortList writes ports as the flags take them.
func PortList(ports []uint16) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(ports), "[]"), " ", ",")
}
