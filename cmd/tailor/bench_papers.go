package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"tailor/bench/gym"
	"tailor/bench/replicate"
	"tailor/bench/report"
	"tailor/bench/scenario"
	"tailor/bench/sim"
	"tailor/policy/papers"
)

const longestTraining = 30 * 24 * time.Hour

func papersCommand() *cobra.Command {
	var (
		seeds    uint64
		training time.Duration
		asJSON   bool
		names    []string
	)
	for _, e := range replicate.Experiments {
		names = append(names, e.Scenario)
	}
	cmd := &cobra.Command{
		Use:       "papers [img-dnn|masstree|rldrm]...",
		Short:     "Train the thesis's and RLDRM's agents on simulations of their own experiments",
		Example:   "  tailor bench papers img-dnn",
		Args:      cobra.OnlyValidArgs,
		ValidArgs: names,
		RunE: func(cmd *cobra.Command, args []string) error {
			if seeds == 0 || training < time.Minute || training > longestTraining {
				return fmt.Errorf("use at least one seed, and --train from 1m to %v", longestTraining)
			}
			for _, e := range replicate.Experiments {
				if len(args) > 0 && !slices.Contains(args, e.Scenario) {
					continue
				}
				fmt.Fprintf(cmd.ErrOrStderr(), "training %s on %s\n", e.Agent, e.Scenario)
				result, err := e.Repeat(cmd.Context(), seeds, training)
				if err != nil {
					return err
				}
				if !asJSON {
					printReplication(cmd.OutOrStdout(), result, training)
				} else if err := json.NewEncoder(cmd.OutOrStdout()).Encode(result); err != nil {
					return err
				}
			}
			return nil
		},
	}
	cmd.Flags().Uint64Var(&seeds, "seeds", 3, "how many agents to train on each scenario")
	cmd.Flags().DurationVar(&training, "train", 30_000*time.Second, "simulated time for which each learns")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON Lines: an object per scenario")
	return cmd
}

func printReplication(out io.Writer, r *replicate.Result, training time.Duration) {
	fmt.Fprintf(out, "%s on %s, simulated\npublished: %s\n%-28s%8s%10s%7s%7s%16s\n",
		r.Agent, r.Scenario, r.Published, "", "QoS", "late", "cores", "ways", "batch vs static")
	row := func(label string, s report.Summary) {
		fmt.Fprintf(out, "%-28s%7.1f%%%9.4f%%%7.2f%7.2f%+15.1f%%\n", label, 100*s.QoS, 100*s.Late, s.Cores, s.Ways, 100*(s.Batch/r.Static.Batch-1))
	}
	for i, point := range r.Curve {
		row(fmt.Sprintf("learning, up to %.0f s", training.Seconds()*float64(i+1)/float64(len(r.Curve))), point)
	}
	for i, trained := range r.Trained {
		row(fmt.Sprint("trained, seed ", i+1), trained)
	}
	row(sim.StaticName, r.Static)
	row(sim.OracleName, r.Oracle)
	fmt.Fprintln(out)
}

func gymCommand() *cobra.Command {
	var (
		task     string
		duration time.Duration
	)
	cmd := &cobra.Command{
		Use:     "gym SCENARIO",
		Short:   "Let another program act in the simulator, over JSON Lines on standard input and output",
		Example: "  tailor bench gym img-dnn --task thesis",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			preset, known := map[string]papers.Preset{"thesis": papers.Thesis, "rldrm": papers.RLDRM}[task]
			if !known {
				return fmt.Errorf("there is no task %q: choose thesis or rldrm", task)
			}
			if duration != 0 && (duration < papers.Interval || duration > longestTraining) {
				return fmt.Errorf("--for %v is out of range: use %v to %v", duration, papers.Interval, longestTraining)
			}
			s, err := scenario.Open(args[0])
			if err != nil {
				return err
			}
			s.Duration = cmp.Or(duration, s.Duration)
			// Reading standard input cannot be interrupted, so a signal leaves the server behind.
			served := make(chan error, 1)
			go func() { served <- gym.Serve(cmd.InOrStdin(), cmd.OutOrStdout(), s, preset) }()
			select {
			case err = <-served:
			case <-cmd.Context().Done():
			}
			return err
		},
	}
	cmd.Flags().StringVar(&task, "task", "thesis", "whose state, actions and reward to use: thesis or rldrm")
	cmd.Flags().DurationVar(&duration, "for", 0, "simulated length of an episode (default: the scenario's)")
	return cmd
}
