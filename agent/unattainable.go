package agent

import (
	"time"

	"tailor/agent/diagnosis"
)

// unattainable returns why a controlled service misses its target whatever it is given, if it does.
func (l *loop) unattainable(s *service) string {
	trial, found := l.controller.Unattainable(s.slot)
	if !found {
		s.diagnosis = diagnosis.Case{}
		return ""
	}
	known := s.diagnosis.Cause != ""
	if s.diagnosis.Look(l.mounts, s.cgroup, trial, time.Now()); !known && s.diagnosis.Cause != "" {
		l.Log.Warn("a service misses its target whatever it is given", "service", s.Name, "likely_cause", s.diagnosis.Cause)
	}
	return s.diagnosis.Cause
}
