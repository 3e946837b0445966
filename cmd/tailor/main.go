// Command tailor keeps latency-critical services inside their targets and gives batch work the rest.
package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	status := execute(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(status)
}

// execute runs one command line and returns the exit status. Cancelling ctx asks it to finish cleanly.
func execute(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	root := rootCommand()
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	if err := root.ExecuteContext(ctx); err != nil {
		fmt.Fprintln(stderr, "tailor:", err)
		return 1
	}
	return 0
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "tailor",
		Short:         "Keep services inside their latency targets and give batch work the rest",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.AddCommand(
		demoCommand(),
		watchCommand(),
		runCommand(), statusCommand(), restoreCommand(), pauseCommand(), resumeCommand(),
		profileCommand(),
		simCommand(),
		trainCommand(),
		reportCommand(),
		doctorCommand(),
		benchCommand(),
	)
	return root
}

func benchCommand() *cobra.Command {
	bench := &cobra.Command{
		Use:   "bench",
		Short: "Benchmarks, and the workloads that they use",
	}
	bench.AddCommand(policyCommand(), serveCommand(), batchCommand(), loadCommand(), accuracyCommand(), colocationCommand(), surgeCommand())
	bench.AddCommand(papersCommand(), gymCommand())
	bench.AddCommand(overheadCommand())
	return bench
}
