package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"tailor/bench/colocation"
	"tailor/bench/loadgen"
	"tailor/bench/rig"
)

func labFlags(command *cobra.Command, options *colocation.Options) {
	command.Flags().StringVar(&options.Policy, "policy", "dqn", "the agent's policy")
	command.Flags().StringVar(&options.Model, "model", "", "model `file` for the agent (default the embedded one)")
	if options.CPUs == 0 {
		command.Flags().IntVar(&options.CPUs, "cpus", 0, "the most CPUs for the service and batch to share (default all)")
	}
}

// inLab runs an experiment and removes its lab afterwards.
func inLab(ctx context.Context, options colocation.Options, contenders []colocation.Contender, experiment func(*colocation.Lab) error) (err error) {
	if options.Tailor, err = os.Executable(); err != nil {
		return err
	}
	lab, err := colocation.Open(options, contenders)
	if err != nil {
		return err
	}
	return errors.Join(unlessInterrupted(ctx, experiment(lab)), lab.Close())
}

// unlessInterrupted replaces the many failures that an interruption causes with one.
func unlessInterrupted(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return errors.New("interrupted")
	}
	return err
}

type colocationRun struct {
	colocation.Comparison
	servers, batches []string
	asJSON           bool
}

func colocationCommand() *cobra.Command {
	var (
		run     colocationRun
		options colocation.Options
		names   []string
	)
	command := &cobra.Command{
		Use:     "colocation",
		Short:   "Compare tailor with fixed settings on real servers, repeatedly and with intervals",
		Example: "  tailor bench colocation --servers redis --batch configure --contenders idle,shared --for 10s",
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) (err error) {
			if run.Contenders, err = colocation.Contenders(names); err != nil {
				return err
			}
			if err := run.Check(); err != nil {
				return err
			}
			return inLab(command.Context(), options, run.Contenders, func(lab *colocation.Lab) error {
				return run.all(command.Context(), command.OutOrStdout(), command.ErrOrStderr(), lab)
			})
		},
	}
	labFlags(command, &options)
	flags := command.Flags()
	flags.StringSliceVar(&run.servers, "servers", colocation.Servers, "the services to try")
	flags.StringSliceVar(&run.batches, "batch", []string{"cpu", "memory", "configure"}, "the batch jobs to try: "+batchKinds())
	flags.StringSliceVar(&names, "contenders", colocation.Compared, "any of "+colocation.ContenderNames())
	flags.DurationVar(&run.Length, "for", 20*time.Second, "how long each trial's load lasts")
	flags.IntVar(&run.Repeats, "repeats", 5, "trials of each contender")
	flags.Uint64Var(&run.Seed, "seed", 1, "seed of the first repeat's arrivals")
	flags.BoolVar(&run.asJSON, "json", false, "print JSON Lines: each trial, and then the total")
	return command
}

func (run colocationRun) all(ctx context.Context, out, progress io.Writer, lab *colocation.Lab) error {
	type table struct {
		colocation.Setup
		Rows []colocation.Row `json:"rows"`
	}
	var tables []table
	for _, server := range run.servers {
		for _, batch := range run.batches {
			if err := lab.Check(server, batch); err != nil {
				return err
			}
			tables = append(tables, table{Setup: colocation.Setup{Server: server, Batch: batch}})
		}
	}
	trials := len(tables) * len(run.Contenders) * run.Repeats
	fmt.Fprintf(progress, "%d trials with %v of load in all\n", trials, time.Duration(trials)*run.Length)
	lines := json.NewEncoder(out)
	run.End = func(t colocation.Trial, o colocation.Outcome) {
		fmt.Fprintf(progress, "%s, %s job, seed %d, %s: QoS %.0f%%, p99 %v, batch work %.1f%%\n",
			t.Setup.Server, t.Setup.Batch, t.Seed, t.Contender.Title, 100*o.Load.QoS, o.Load.P99, 100*o.BatchWork)
		if run.asJSON {
			_ = lines.Encode(map[string]any{"setup": t.Setup, "contender": t.Contender.Name, "seed": t.Seed, "outcome": o})
		}
	}
	for i := range tables {
		t := &tables[i]
		var err error
		if t.Setup, err = lab.Calibrate(ctx, t.Server, t.Batch); err != nil {
			return err
		}
		if t.Rows, err = lab.Compare(ctx, t.Setup, run.Comparison); err != nil {
			return err
		}
		if !run.asJSON {
			printComparison(out, lab, t.Setup, t.Rows)
			fmt.Fprintln(out)
		}
	}
	if run.asJSON {
		return lines.Encode(map[string]any{"total": true, "cpus": lab.Arena.Set(), "generator_cpus": lab.Generator, "tables": tables})
	}
	return nil
}

func printComparison(out io.Writer, lab *colocation.Lab, setup colocation.Setup, rows []colocation.Row) {
	fmt.Fprintf(out, "%v\nThe load went from %.0f/s to %.0f/s and back.\n\n", setup, setup.Low, setup.Peak)
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	header := []string{"", "QoS %", "late %", "p50 ms", "p99 ms", "batch work %", "batch CPUs", "other CPUs"}
	repeated := len(rows[0].Outcomes) > 1
	if repeated {
		header = append(header, "QoS less cpu.idle's", "work less cpu.idle's")
	}
	fmt.Fprintln(table, strings.Join(header, "\t"))
	var worst loadgen.Total
	for _, r := range rows {
		cells := []string{
			r.Title, interval(&r.QoS, 100, 0), interval(&r.Late, 100, 2), interval(&r.P50, 1e-3, 2), interval(&r.P99, 1e-3, 1),
			interval(&r.BatchWork, 100, 1), interval(&r.BatchCores, 1, 2), interval(&r.OtherCores, 1, 2), interval(r.QoSOverIdle, 100, 0), interval(r.BatchOverIdle, 100, 1),
		}
		fmt.Fprintln(table, strings.Join(cells[:len(header)], "\t"))
		for _, o := range r.Outcomes {
			if o.Load.SendLag.P99 >= worst.SendLag.P99 {
				worst = o.Load
			}
		}
	}
	table.Flush()
	fmt.Fprintln(out, "\nQoS is the share of 2 s windows that met the target at the client. Batch work is relative to running alone.")
	fmt.Fprintln(out, "Other CPUs went to neither side: to the load generator, the agent and whatever else the machine ran.")
	if repeated {
		fmt.Fprintf(out, "Each figure is the mean of %d trials, with its 95%% interval.\n", len(rows[0].Outcomes))
	}
	fmt.Fprintf(out, "%s\nIn its worst trial it %s.\nThe static split gives the service CPUs %v.\n", lab.Layout(), worst.Conduct(), setup.Static)
}

func interval(e *rig.Estimate, scale float64, decimals int) string {
	switch {
	case e == nil:
		return "-"
	case e.Margin == nil:
		return fmt.Sprintf("%.*f", decimals, scale*e.Mean)
	}
	return fmt.Sprintf("%.*f ± %.*f", decimals, scale*e.Mean, decimals, scale**e.Margin)
}
