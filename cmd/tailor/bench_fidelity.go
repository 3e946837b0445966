package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"tailor/bench/fidelity"
)

func fidelityCommand() *cobra.Command {
	var (
		plan   fidelity.Plan
		asJSON bool
	)
	command := &cobra.Command{
		Use:     "fidelity",
		Short:   "Compare the simulator's latencies with a real service's, on the same requests",
		Example: "  tailor bench fidelity --cpus 1,2,4 --for 10s",
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) (err error) {
			if plan.Tailor, err = os.Executable(); err != nil {
				return err
			}
			lines := json.NewEncoder(command.OutOrStdout())
			plan.Report = func(run fidelity.Run) {
				fmt.Fprintf(command.ErrOrStderr(), "%d CPUs at %.0f%%: p99 %v real, %v simulated\n", run.CPUs, 100*run.Load, run.Real.P99, run.Simulated.P99)
				if asJSON {
					_ = lines.Encode(run)
				}
			}
			rows, err := fidelity.Compare(command.Context(), plan)
			if err != nil {
				return unlessInterrupted(command.Context(), err)
			}
			if asJSON {
				return lines.Encode(map[string]any{"total": true, "rows": rows})
			}
			return printFidelity(command.OutOrStdout(), rows)
		},
	}
	flags := command.Flags()
	flags.IntSliceVar(&plan.CPUs, "cpus", []int{1, 2}, "the numbers of CPUs to give the service")
	flags.Float64SliceVar(&plan.Loads, "loads", []float64{0.2, 0.4, 0.6, 0.8}, "shares of the service's capacity")
	flags.DurationVar(&plan.Length, "for", 2*time.Second, "how long each load lasts")
	flags.IntVar(&plan.Repeats, "repeats", 5, "runs of each load")
	flags.Uint64Var(&plan.Seed, "seed", 1, "seed of the first run's arrivals")
	flags.BoolVar(&asJSON, "json", false, "print JSON Lines: each run, and then the total")
	return command
}

func printFidelity(out io.Writer, rows []fidelity.Row) error {
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "CPUs\tload %\treal p50\tsimulated\terror %\treal p99\tsimulated\terror %\tstolen %")
	for _, r := range rows {
		fmt.Fprintf(table, "%d\t%.0f\t%v\t%v\t%s\t%v\t%v\t%s\t%.1f\n", r.CPUs, 100*r.Load,
			r.Real.P50, r.Simulated.P50, interval(&r.P50Error, 100, 0), r.Real.P99, r.Simulated.P99, interval(&r.P99Error, 100, 0), 100*r.Stolen)
	}
	return table.Flush()
}
