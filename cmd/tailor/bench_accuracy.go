package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"tailor/bench/accuracy"
	"tailor/bench/loadgen"
)

type accuracyRun struct {
	cases   []accuracy.Case
	levels  []accuracy.Level
	clients []accuracy.Client
	length  time.Duration
	asJSON  bool

	out                   io.Writer
	rows, missed, skipped int
}

func accuracyCommand() *cobra.Command {
	var (
		run                    accuracyRun
		cases, levels, clients []string
	)
	command := &cobra.Command{
		Use:   "accuracy",
		Short: "Compare the probe's latencies and counts with those of clients, on real servers",
		Example: "  tailor bench accuracy\n" +
			"  tailor bench accuracy --cases nginx-tls --levels knee,overload --clients= --for 10s",
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			var problems [4]error
			run.cases, problems[0] = accuracy.Choose(accuracy.Cases, cases)
			run.levels, problems[1] = accuracy.Choose(accuracy.Levels, levels)
			run.clients, problems[2] = accuracy.Choose(accuracy.Clients, clients)
			if run.length < 100*time.Millisecond {
				problems[3] = errors.New("--for must be at least 100ms")
			}
			tailor, err := os.Executable()
			if err := errors.Join(append(problems[:], err)...); err != nil {
				return err
			}
			lab, err := accuracy.Open(tailor)
			if err != nil {
				return err
			}
			run.out = command.OutOrStdout()
			return errors.Join(unlessInterrupted(command.Context(), run.all(command.Context(), command.ErrOrStderr(), lab)), lab.Close())
		},
	}
	flags := command.Flags()
	flags.StringSliceVar(&cases, "cases", accuracy.Names(accuracy.Cases), "servers to time with the open-loop client")
	flags.StringSliceVar(&levels, "levels", accuracy.Names(accuracy.Levels), "loads for each case")
	flags.StringSliceVar(&clients, "clients", accuracy.Names(accuracy.Clients), "outside clients that check the count")
	flags.DurationVar(&run.length, "for", 3*time.Second, "how long each load lasts")
	flags.BoolVar(&run.asJSON, "json", false, "print JSON Lines")
	return command
}

const (
	accuracyRow = "%-16s %-9s %8v %7s %8v %8v %8v %7s %8v %8v %8v %7s  %-12s %s\n"
	countRow    = "%-16s %8v %8v %8s  %s\n"
)

func (run *accuracyRun) all(ctx context.Context, notes io.Writer, lab *accuracy.Lab) error {
	available := func(name string, lack error) bool {
		if lack != nil {
			run.skipped++
			fmt.Fprintf(notes, "skipping %s: %v\n", name, lack)
		}
		return lack == nil
	}
	if !run.asJSON && len(run.cases) > 0 {
		fmt.Fprintf(run.out, "Servers run on CPU %v and the open-loop client on CPU %v. Errors are the probe's, relative to the client.\n"+
			"\"stamped\" is the client's figure by the kernel's timestamps, without its own time to write and read.\n\n", lab.ServerCPU, lab.ClientCPU)
		fmt.Fprintf(run.out, accuracyRow, "case", "load", "requests", "error", "p50", "stamped", "probe", "error", "p99", "stamped", "probe", "error", "probe says", "missed")
	}
	for _, c := range run.cases {
		if !available(c.Name, lab.Check(c)) {
			continue
		}
		if err := lab.Compare(ctx, c, run.levels, run.length, run.printRow); err != nil {
			return fmt.Errorf("%s: %w", c.Name, err)
		}
	}
	if !run.asJSON && len(run.clients) > 0 {
		fmt.Fprintf(run.out, "\n"+countRow, "outside client", "requests", "probe", "error", "missed")
	}
	for _, c := range run.clients {
		if !available(c.Name, lab.CheckClient(c)) {
			continue
		}
		count, err := lab.Count(ctx, c)
		if err != nil {
			return fmt.Errorf("%s: %w", c.Name, err)
		}
		run.printCount(count)
	}
	return run.emit(map[string]any{"total": true, "rows": run.rows, "missed": run.missed, "skipped": run.skipped},
		"\n%d of %d rows missed a tolerance; %d cases and clients were skipped.\n", run.missed, run.rows, run.skipped)
}

// emit prints an object as JSON, or else a line of text.
func (run *accuracyRun) emit(object any, format string, args ...any) error {
	if run.asJSON {
		return json.NewEncoder(run.out).Encode(object)
	}
	_, err := fmt.Fprintf(run.out, format, args...)
	return err
}

// verdict counts a row and returns its last cell.
func (run *accuracyRun) verdict(misses []string) string {
	run.rows++
	run.missed += min(len(misses), 1)
	return cmp.Or(strings.Join(misses, ", "), "-")
}

func (run *accuracyRun) printRow(r accuracy.Row) {
	p50, p99 := loadgen.Micros(r.Probe.P50), loadgen.Micros(r.Probe.P99)
	_ = run.emit(r, accuracyRow, r.Case, r.Level, r.Client.Answered, fmt.Sprintf("%+.1f%%", 100*accuracy.Error(r.Probe.Requests, r.Client.Answered)),
		r.Client.P50, r.Client.Stamped.P50, p50, fmt.Sprintf("%+.1f%%", 100*accuracy.Error(p50, r.Client.P50)),
		r.Client.P99, r.Client.Stamped.P99, p99, fmt.Sprintf("%+.1f%%", 100*accuracy.Error(p99, r.Client.P99)), r.Probe.State, run.verdict(r.Misses))
}

func (run *accuracyRun) printCount(c accuracy.Count) {
	var misses []string
	if !c.Agrees {
		misses = []string{"count"}
	}
	_ = run.emit(c, countRow, c.Name, c.Client, c.Probe, fmt.Sprintf("%+.2f%%", 100*accuracy.Error(c.Probe, c.Client)), run.verdict(misses))
}
