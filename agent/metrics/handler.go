// Package metrics serves an agent's status to Prometheus. Everything is worked out when it is asked
// for, from a copy, so a scrape never holds up a step. No request can change anything.
package metrics

import (
	"fmt"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"tailor/agent/status"
)

// maxScrapes bounds what clients can make the agent spend at once.
const maxScrapes = 2

// Handler serves /metrics, and /healthz, which fails while the control loop is stuck.
func Handler(current func() *status.Status) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector(current), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	routes := http.NewServeMux()
	// A gzip writer would be the agent's largest allocation.
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes, DisableCompression: true}))
	routes.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		mode := current().Mode
		if mode == status.Stuck {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		fmt.Fprintln(w, mode)
	})
	return routes
}
