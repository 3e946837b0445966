package doctor

import (
	"slices"
	"strings"
	"testing"

	"tailor/agent/config"
	"tailor/internal/cgroupfs"
	"tailor/internal/testenv"
)

func TestThePMUIsLeftAloneIfTheConfigSaysSo(t *testing.T) {
	testenv.Root(t)
	report := Run(t.Context(), Options{Config: func(cgroupfs.Mounts) (*config.Config, error) {
		return &config.Config{Policy: "static", StateDir: t.TempDir()}, nil
	}})
	if !slices.ContainsFunc(report, func(f Finding) bool { return f.Topic == "pmu" && strings.Contains(f.What, "not used") }) {
		t.Errorf("got %+v", report)
	}
}
