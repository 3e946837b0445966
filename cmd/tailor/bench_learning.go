package main

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"tailor/bench/learning"
	"tailor/policy/dqn"
)

func learningCommand() *cobra.Command {
	var modelPath string
	var seed uint64
	var asJSON bool
	cmd := &cobra.Command{
		Use:     "learning [STORY]...",
		Short:   "Compare learning on the host with a frozen model, in the simulator",
		Long:    "Compare learning on the host with a frozen model, on the simulated img-dnn. The stories:\n",
		Example: "  tailor bench learning\n  tailor bench learning surges --seed 2",
		Args:    cobra.OnlyValidArgs,
		RunE: func(cmd *cobra.Command, names []string) error {
			m, err := dqn.Load(modelPath)
			if err != nil {
				return err
			}
			for _, story := range learning.Stories {
				if len(names) > 0 && !slices.Contains(names, story.Name) {
					continue
				}
				rows, err := story.Compare(cmd.Context(), m, seed)
				if err != nil {
					return err
				}
				if !asJSON {
					printStory(cmd.OutOrStdout(), story, rows)
				} else if err := json.NewEncoder(cmd.OutOrStdout()).Encode(rows); err != nil {
					return err
				}
			}
			return cmd.Context().Err()
		},
	}
	for _, story := range learning.Stories {
		cmd.ValidArgs = append(cmd.ValidArgs, story.Name)
		cmd.Long += fmt.Sprintf("\n  %-12s %s", story.Name, story.About)
	}
	cmd.Flags().StringVar(&modelPath, "model", "", "the model `file`, instead of the embedded one")
	cmd.Flags().Uint64Var(&seed, "seed", 1, "the seed of the requests and of learning")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON Lines: a list of rows per story")
	return cmd
}

func printStory(out io.Writer, story learning.Story, rows []learning.Row) {
	fmt.Fprintf(out, "%s, simulated: %s\n%-20s%12s%7s%14s%7s%12s%11s\n",
		story.Name, story.About, "", "frozen QoS", "batch", "learning QoS", "batch", "promotions", "rollbacks")
	for _, r := range rows {
		label := fmt.Sprintf("to hour %g", r.Hours)
		if r.Changed {
			label += ", changed"
		}
		fmt.Fprintf(out, "%-20s%11.2f%%%7.3f%13.2f%%%7.3f%12d%11d\n",
			label, 100*r.Frozen.QoS, r.Frozen.Batch, 100*r.Learning.QoS, r.Learning.Batch, r.Learning.Promotions, r.Learning.Rollbacks)
	}
	fmt.Fprintln(out)
}
