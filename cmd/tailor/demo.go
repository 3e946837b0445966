package main

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"tailor/bench/colocation"
	"tailor/bench/loadgen"
)

func demoCommand() *cobra.Command {
	var (
		options       colocation.Options
		server, batch string
	)
	comparison := colocation.Comparison{Repeats: 1, Seed: 1}
	command := &cobra.Command{
		Use:   "demo",
		Short: "Run a real service beside a batch job on this machine, with and without tailor",
		Long: "Run a real service under a rising and falling load beside a batch job, in scratch cgroups, and compare\n" +
			"no isolation, a static split, cpu.idle and tailor in both modes. It takes root and about two minutes.",
		Example: "  tailor demo\n  tailor demo --server nginx --batch configure",
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) (err error) {
			if comparison.Contenders, err = colocation.Contenders(colocation.Usual); err != nil {
				return err
			}
			if err := comparison.Check(); err != nil {
				return err
			}
			return inLab(command.Context(), options, comparison.Contenders, func(lab *colocation.Lab) error {
				return showDemo(command.Context(), command.OutOrStdout(), lab, server, batch, comparison)
			})
		},
	}
	labFlags(command, &options)
	command.Flags().StringVar(&server, "server", "bench", "the service: "+strings.Join(colocation.Servers, ", "))
	command.Flags().StringVar(&batch, "batch", "cpu", "the batch job: "+batchKinds())
	command.Flags().DurationVar(&comparison.Length, "for", 20*time.Second, "how long each contender is under load")
	return command
}

func showDemo(ctx context.Context, out io.Writer, lab *colocation.Lab, server, batch string, comparison colocation.Comparison) error {
	fmt.Fprintln(out, "Measuring the service and the batch job, each alone.")
	setup, err := lab.Calibrate(ctx, server, batch)
	if err != nil {
		return err
	}
	turn := 0
	comparison.Begin = func(trial colocation.Trial) {
		turn++
		fmt.Fprintf(out, "\n%d of %d: %s\n", turn, len(comparison.Contenders), trial.Contender.Title)
		fmt.Fprintf(out, liveRow, "time", "load", "p99", fmt.Sprintf("%*s", gaugeTarget+1, "target "+setup.Target.String()+" |"), "service on", "batch on", "ways", "batch work")
	}
	comparison.Watch = func(s colocation.Second) {
		if s.Load.Seconds > comparison.Length.Seconds() {
			return // only the last replies are awaited
		}
		p99, bar := s.Load.P99.String(), gauge(s.Load.P99/setup.Target)
		if s.Load.Answered == 0 {
			p99 = "none"
		}
		fmt.Fprintf(out, liveRow, fmt.Sprintf("%.0fs", s.Load.Seconds), fmt.Sprintf("%d/s", s.Load.Requests), p99, bar,
			s.Placement.Service, s.Placement.Batch, s.Ways, fmt.Sprintf("%.0f%%", 100*s.BatchWork))
	}
	rows, err := lab.Compare(ctx, setup, comparison)
	if err != nil {
		return err
	}
	fmt.Fprintln(out)
	printComparison(out, lab, setup, rows)
	fmt.Fprintln(out, "These are single runs. `tailor bench colocation` repeats them and gives intervals.")
	return nil
}

const (
	liveRow                 = "%4s %7s %7s  %-22s %-11v %-11v %4v %11s\n"
	gaugeTarget, gaugeWidth = 14, 21
)

// gauge draws a latency, given as a multiple of the target, against a mark at the target.
func gauge(ofTarget loadgen.Micros) string {
	cells := int(min(ofTarget*gaugeTarget+0.5, gaugeWidth))
	within := min(cells, gaugeTarget)
	if ofTarget > 1 {
		cells = max(cells, gaugeTarget+1)
	}
	return strings.Repeat("=", within) + strings.Repeat(" ", gaugeTarget-within) + "|" + strings.Repeat("!", cells-within)
}
