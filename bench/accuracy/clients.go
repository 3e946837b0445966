package accuracy

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"tailor/agent/monitor"
	"tailor/bench/rig"
	"tailor/policy"
)

// Client is somebody else's load generator. It checks only the count: these programs wait for a reply
// before they send again, so their latencies hold their own queueing.
type Client struct {
	Name  string
	Style Style

	server  rig.ServerSpec
	command string // with PORT and QUERY to fill in
	count   string // a pattern that finds the number of requests in its output
}

// Clients lists every outside client.
var Clients = []Client{
	{"wrk", Serial, cheapest("nginx", ""), "wrk -t1 -c4 -d1s http://127.0.0.1:PORT/page.txt", `(\d+) requests in`},
	{"wrk-tls", Serial, cheapest("nginx", "https"), "wrk -t1 -c4 -d1s https://127.0.0.1:PORT/page.txt", `(\d+) requests in`},
	{"redis-benchmark", Serial, cheapest("redis", ""), "redis-benchmark -h 127.0.0.1 -p PORT -c 8 -n 20000 -t get", `(\d+) requests completed`},
	{"pgbench", Serial, cheapest("postgres", ""), "pgbench -h 127.0.0.1 -p PORT -U postgres -n -c 4 -t 5000 -f QUERY postgres", `processed: (\d+)`},
	{"h2load", Streams, cheapest("nginx", "h2c"), "h2load -c4 -m16 -n20000 http://127.0.0.1:PORT/page.txt", `(\d+) succeeded`},
	{"h2load-go", Streams, cheapest("go-http", "h2c"), "h2load -c4 -m16 -n20000 http://127.0.0.1:PORT/", `(\d+) succeeded`},
}

func (c Client) String() string { return c.Name }

func (c Client) program() string { return strings.Fields(c.command)[0] }

// CheckClient reports whether a client and its server are installed.
func (l *Lab) CheckClient(c Client) error {
	_, err := exec.LookPath(c.program())
	return errors.Join(err, l.Check(Case{server: c.server}))
}

// Count is how many requests an outside client and the probe each counted.
type Count struct {
	Name   string `json:"outside_client"`
	Client uint64 `json:"client_requests"`
	Probe  uint64 `json:"probe_requests"`
	Agrees bool   `json:"agrees"`
}

// Count runs an outside client against its server.
func (l *Lab) Count(ctx context.Context, c Client) (Count, error) {
	query := filepath.Join(l.rig.Dir, "query.sql")
	if err := os.WriteFile(query, []byte("SELECT 1;\n"), 0o600); err != nil {
		return Count{}, err
	}
	count := Count{Name: c.Name}
	err := l.serving(ctx, c.server, func(server rig.Server) error {
		argv := strings.Fields(c.command)
		for i := range argv {
			argv[i] = strings.NewReplacer("PORT", server.Port, "QUERY", query).Replace(argv[i])
		}
		seen, err := server.Watch(ctx, l.monitor, policy.Target{}, func(*monitor.Group) error {
			output, err := exec.CommandContext(ctx, argv[0], argv[1:]...).CombinedOutput()
			found := regexp.MustCompile(c.count).FindSubmatch(output)
			if err != nil || found == nil {
				return errors.Join(err, fmt.Errorf("%s gave no count: %s", argv[0], output))
			}
			count.Client, err = strconv.ParseUint(string(found[1]), 10, 64)
			return err
		})
		count.Probe = seen.Requests
		return err
	})
	count.Agrees = countAgrees(count.Probe, count.Client, c.Style)
	return count, err
}
