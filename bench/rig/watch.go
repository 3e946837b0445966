package rig

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"tailor/agent/monitor"
	"tailor/policy"
)

const (
	// readInterval is how often the probe is read, as by the agent.
	readInterval = 100 * time.Millisecond
	// Settling is long enough for the probe's latest samples to have been read.
	Settling = 3 * readInterval
)

// Watch measures the server from the kernel while client runs. It returns what the probe saw since the
// client last took a summary, or else since the start.
func (s Server) Watch(ctx context.Context, m *monitor.Monitor, target policy.Target, client func(*monitor.Group) error) (monitor.Summary, error) {
	probe, err := m.Add(monitor.Spec{Name: s.URL, Dir: s.Group.Dir(), Target: target})
	if err != nil {
		return monitor.Summary{}, err
	}
	var group errgroup.Group
	running, done := context.WithCancel(ctx)
	defer done()
	group.Go(func() error {
		defer done()
		return errors.Join(client(probe), Sleep(ctx, Settling))
	})
	var measurement policy.Measurement
	for last := false; !last; probe.Read(&measurement) {
		last = Sleep(running, readInterval) != nil
	}
	err = group.Wait()
	summary := probe.Summary()
	return summary, errors.Join(err, m.Remove(probe))
}
