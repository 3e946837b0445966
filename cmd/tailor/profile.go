package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"tailor/bench/profile"
)

func profileCommand() *cobra.Command {
	var (
		plan   profile.Plan
		asJSON bool
	)
	command := &cobra.Command{
		Use:   "profile URL -- COMMAND...",
		Short: "Find a server's knee, suggest a target, and see what cores and ways do for it",
		Long: "Start a server in a scratch cgroup and load it at URL, as `tailor bench load` does: at rising rates, then\n" +
			"with fewer cores, then with fewer cache ways.",
		Example: "  tailor profile redis://127.0.0.1:7000 --request 'GET key' -- redis-server --port 7000",
		RunE: func(command *cobra.Command, args []string) (err error) {
			if command.ArgsLenAtDash() != 1 || len(args) < 2 {
				return errors.New("give one URL, then -- and the command that starts the server")
			}
			plan.URL, plan.Command = args[0], args[1:]
			if plan.Tailor, err = os.Executable(); err != nil {
				return err
			}
			out := command.OutOrStdout()
			lines := json.NewEncoder(out)
			plan.Report = pointPrinter(out)
			plan.Waiting = func(why error) { fmt.Fprintf(command.ErrOrStderr(), "Still waiting for the server: %v\n", why) }
			if asJSON {
				plan.Report = func(point profile.Point) { _ = lines.Encode(point) }
			}
			result, err := profile.Run(command.Context(), plan)
			if err != nil {
				return unlessInterrupted(command.Context(), err)
			}
			if asJSON {
				return lines.Encode(struct {
					Total bool `json:"total"`
					profile.Profile
				}{true, result})
			}
			printProfile(out, result)
			return nil
		},
	}
	flags := command.Flags()
	flags.StringVar(&plan.Request, "request", "", "the redis command, memcached get or SQL query to send")
	flags.IntVar(&plan.Connections, "connections", 64, "connections, each with one request at a time")
	flags.DurationVar(&plan.Length, "for", 5*time.Second, "how long each point lasts")
	flags.BoolVar(&asJSON, "json", false, "print JSON Lines: each point, and then the total")
	return command
}

// pointPrinter starts a new table for each sweep.
func pointPrinter(out io.Writer) func(profile.Point) {
	const row = "%10v %6v %5v %9v %9v %9v\n"
	var sweep profile.Sweep
	return func(p profile.Point) {
		if p.Sweep != sweep {
			sweep = p.Sweep
			fmt.Fprintf(out, "Latency against %s\n"+row, sweep, "requests/s", "cores", "ways", "p50", "p99", "CPUs used")
		}
		ways := "all"
		if p.Ways > 0 {
			ways = strconv.Itoa(p.Ways)
		}
		used := p.Kernel.CPU * p.Kernel.Seconds / p.Client.Seconds
		fmt.Fprintf(out, row, int(p.Rate), p.Cores, ways, p.Client.P50, p.Client.P99, fmt.Sprintf("%.2f", used))
	}
}

func printProfile(out io.Writer, p profile.Profile) {
	if p.NoWays != "" {
		fmt.Fprintf(out, "Ways were not varied: %s\n", p.NoWays)
	}
	fmt.Fprintln(out, "Correlation with load")
	for _, name := range slices.Sorted(maps.Keys(p.Correlations)) {
		fmt.Fprintf(out, "  %-20s %+.3f\n", name, p.Correlations[name])
	}
	fmt.Fprintf(out, "\nThe server ran on CPUs %v and the load generator on %v.\n", p.CPUs, p.GeneratorCPUs)
	if p.GeneratorBound {
		fmt.Fprintln(out, "The generator was nearly saturated, so the knee may be its own: use a dearer request.")
	}
	if p.OtherCores > 0.15*float64(p.CPUs.Count()) {
		fmt.Fprintf(out, "Other work took up to %.2f of those CPUs, so the server can do better: use an idle machine.\n", p.OtherCores)
	}
	fmt.Fprintf(out, "The server answered at most %.0f requests/s, and its knee is at %.0f.\n", p.Capacity, p.Knee)
	if p.LeastCores > 0 {
		fmt.Fprintf(out, "At half that load it met the target below on %d of %d CPUs.\n", p.LeastCores, p.CPUs.Count())
	}
	if p.LeastWays > 0 {
		fmt.Fprintf(out, "On all its CPUs, it did so with %d cache ways.\n", p.LeastWays)
	}
	fmt.Fprint(out, "Suggested target:\n\n")
	fmt.Fprintf(out, "  slo: {percentile: 99, latency: %v}\n", p.Target)
}
