package contest

import (
	"fmt"
	"io"
	"math"
	"slices"
	"text/tabwriter"

	"tailor/bench/scenario"
	"tailor/bench/sim"
)

// Print writes the standings as tables.
func Print(out io.Writer, all Field) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	field := all.Reachable()
	fmt.Fprintf(w, "Simulated. The oracle reaches 99%% QoS in %d of %d scenarios; the tables are of those, unless they say otherwise.\n", len(field), len(all))
	if len(field) > 0 {
		printContenders(w, field)
		printParts(w, field)
		printRules(w, field)
		printBehaviour(w, field)
	}
	printPapers(w, all.Where(func(o Outcome) bool { return o.Kind == KindBuiltin }))
	beyond := all.Where(func(o Outcome) bool { return !o.Scores[sim.OracleName].Met() })
	printMeans(w, "out of reach, shared", beyond.Where(func(o Outcome) bool { return !o.Exclusive }), DQN, Unguarded, "idle")
	printMeans(w, "out of reach, exclusive", beyond.Where(func(o Outcome) bool { return o.Exclusive }), DQN, Unguarded, "idle")
	return w.Flush()
}

func printContenders(w io.Writer, f Field) {
	fmt.Fprintln(w, "\npolicy\tQoS\tscenarios at 99%\tbatch\tshare of the oracle's gain [95%]")
	for _, name := range append([]string{sim.OracleName, sim.StaticName, DQN, Unguarded, Float, GuardAlone, "none", "idle", IdleCPUSet}, Rules...) {
		mean := f.Mean(name)
		low, high := f.Interval(func(f Field) float64 { return f.Gain(name) })
		fmt.Fprintf(w, "%s\t%.2f%%\t%.0f%%\t%.3f\t%.0f%% [%.0f, %.0f]\n",
			name, 100*(1-mean.Missed), 100*f.ShareMet(name), mean.Batch, 100*f.Gain(name), 100*low, 100*high)
	}
}

func printParts(w io.Writer, f Field) {
	fmt.Fprintln(w, "\ndqn on\tscenarios\tQoS\tat 99%\tbatch\tstatic\toracle\tshare of the gain")
	row := func(label string, matches func(Outcome) bool) {
		if part := f.Where(matches); len(part) > 0 {
			fmt.Fprintf(w, "%s\t%d\t%.2f%%\t%.0f%%\t%.3f\t%.3f\t%.3f\t%.0f%%\n", label, len(part), 100*(1-part.Mean(DQN).Missed),
				100*part.ShareMet(DQN), part.Mean(DQN).Batch, part.Mean(sim.StaticName).Batch, part.Mean(sim.OracleName).Batch, 100*part.Gain(DQN))
		}
	}
	row("exclusive", func(o Outcome) bool { return o.Exclusive })
	row("shared", func(o Outcome) bool { return !o.Exclusive })
	row("PMU and resctrl", func(o Outcome) bool { return o.PMU && o.Resctrl })
	row("PMU alone", func(o Outcome) bool { return o.PMU && !o.Resctrl })
	row("resctrl alone", func(o Outcome) bool { return !o.PMU && o.Resctrl })
	row("neither", func(o Outcome) bool { return !o.PMU && !o.Resctrl })
	row("up to 8 CPUs", func(o Outcome) bool { return o.CPUs <= 8 })
	row("64 CPUs or more", func(o Outcome) bool { return o.CPUs >= 64 })
	row("sudden steps", func(o Outcome) bool { return o.Shape == scenario.Steps && o.Kind != KindTrace })
	var kinds []string
	for _, o := range f {
		if !slices.Contains(kinds, o.Kind) {
			kinds = append(kinds, o.Kind)
			row(o.Kind, func(other Outcome) bool { return other.Kind == o.Kind })
		}
	}
}

func printRules(w io.Writer, f Field) {
	ours, oracle := f.Mean(DQN), f.Mean(sim.OracleName)
	fmt.Fprintf(w, "\nrule, best setting\tmissed at the dqn's batch work (dqn %.2f%%)\tmore than the dqn [95%%]\tbehind the oracle at the dqn's QoS (dqn %.3f)\n",
		100*ours.Missed, oracle.Batch-ours.Batch)
	for _, rule := range Rules {
		missed, excess, behind := "never does as much", "", "never misses as few"
		if m := f.MissedAt(rule, ours.Batch); !math.IsInf(m, 0) {
			low, high := f.Interval(func(f Field) float64 {
				ours := f.Mean(DQN)
				return min(f.MissedAt(rule, ours.Batch), 1) - ours.Missed
			})
			missed, excess = fmt.Sprintf("%.2f%%", 100*m), fmt.Sprintf("[%.2f, %.2f]", 100*low, 100*high)
		}
		if batch := f.BatchAt(rule, ours.Missed); !math.IsInf(batch, 0) {
			behind = fmt.Sprintf("%.3f", oracle.Batch-batch)
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", rule, missed, excess, behind)
	}
}

func printBehaviour(w io.Writer, f Field) {
	ours := f.Mean(DQN)
	fmt.Fprintf(w, "\nThe guard causes %.0f%% of changes.\n", 100*ours.GuardChanges/ours.Changes)
	if steady := f.Where(func(o Outcome) bool { return o.Shape == scenario.Steady && o.Kind != KindTrace }); len(steady) > 0 {
		restless := steady.Where(func(o Outcome) bool { return o.Scores[DQN].Changes > 0.5 })
		fmt.Fprintf(w, "Under steady load: %.2f changes a second; over 0.5 in %d of %d scenarios.\n", steady.Mean(DQN).Changes, len(restless), len(steady))
	}
	enough := f.Where(func(o Outcome) bool { return !o.Exclusive && o.Scores["idle"].Met() })
	printBehindIdle(w, "with the idle class", enough.Where(func(o Outcome) bool { return o.IdleClass }))
	printBehindIdle(w, "with only a low weight", enough.Where(func(o Outcome) bool { return !o.IdleClass }))
	missing := f.Where(func(o Outcome) bool { return !o.Scores["idle"].Met() })
	printMeans(w, "where idle misses", missing, sim.OracleName, DQN, Unguarded, GuardAlone, "buffer", "idle", IdleCPUSet)
}

func printMeans(w io.Writer, label string, f Field, contenders ...string) {
	if len(f) == 0 {
		return
	}
	fmt.Fprintf(w, "\n%s (%d)\tQoS\tbatch\n", label, len(f))
	for _, name := range contenders {
		fmt.Fprintf(w, "%s\t%.2f%%\t%.3f\n", name, 100*(1-f.Mean(name).Missed), f.Mean(name).Batch)
	}
}

func printBehindIdle(w io.Writer, label string, f Field) {
	if len(f) == 0 {
		return
	}
	behind := func(o Outcome) float64 { return 1 - o.Scores[DQN].Batch/o.Scores["idle"].Batch }
	worst := 0.0
	for _, o := range f {
		worst = max(worst, behind(o))
	}
	fmt.Fprintf(w, "Shared, %s, where idle meets the target: batch is %.1f%% behind idle; over 2%% in %d of %d scenarios, at worst %.1f%%.\n",
		label, 100*(1-f.Mean(DQN).Batch/f.Mean("idle").Batch), len(f.Where(func(o Outcome) bool { return behind(o) > 0.02 })), len(f), 100*worst)
}

func printPapers(w io.Writer, f Field) {
	if len(f) == 0 {
		return
	}
	fmt.Fprintln(w, "\nscenario\tpolicy\tQoS\tlate or lost\tcores\tways\tbatch")
	for _, o := range f {
		for _, name := range []string{sim.StaticName, sim.OracleName, DQN} {
			s := o.Scores[name]
			fmt.Fprintf(w, "%s\t%s\t%.2f%%\t%.4f%%\t%.2f\t%.2f\t%.3f\n", o.Name, name, 100*(1-s.Missed), 100*s.Late, s.Cores, s.Ways, s.Batch)
		}
	}
}
