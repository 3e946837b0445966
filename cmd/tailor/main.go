// Command tailor keeps latency-critical services inside their targets and gives batch work the rest.
package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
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
		Use:   "tailor",
		Short: "Keep services inside their latency targets and give batch work the rest",
		Long: `tailor times the requests of unmodified services from the kernel, and moves batch work off the
CPUs and cache ways that they need to meet their targets. Measuring and controlling need root.`,
		Example: `  tailor watch          what serves TCP here, and how quickly
  tailor init           write a config, with suggested targets
  tailor run --dry-run  say what would be changed
  tailor status         what the running agent is doing, and why`,
		Version:       version(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title})
		for _, cmd := range commands {
			cmd.GroupID = title
			root.AddCommand(cmd)
		}
	}
	group("Look at a host:", tidy(demoCommand()), tidy(doctorCommand()), watchCommand())
	group("Control it:", initCommand(), runCommand(), statusCommand(), pauseCommand(), resumeCommand(), restoreCommand())
	group("Study policies:", simCommand(), tidy(trainCommand()), tidy(profileCommand()), reportCommand(), benchCommand())
	root.AddCommand(manCommand())
	return root
}

func init() { cobra.EnableCommandSorting = false }

// version is the checkout's tag, or else its commit, as the Go toolchain has stamped it.
func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

func benchCommand() *cobra.Command {
	bench := &cobra.Command{
		Use:   "bench",
		Short: "Benchmarks, and the workloads that they use",
		Example: `  tailor bench overhead  what tailor costs on this host
  tailor bench policy    every policy, on simulated hosts`,
		// Without these, a mistyped benchmark would print the help and succeed.
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	bench.AddCommand(policyCommand(), serveCommand(), batchCommand(), loadCommand(), learningCommand(), papersCommand(), gymCommand())
	for _, experiment := range []*cobra.Command{accuracyCommand(), colocationCommand(), surgeCommand(), overheadCommand(), fidelityCommand()} {
		bench.AddCommand(tidy(experiment))
	}
	return bench
}
