package kube

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"tailor/agent/config"
)

const (
	// patience bounds every request but a watch.
	patience = time.Minute
	// A failed request is repeated after a time that doubles between these, and up to as much again.
	firstRetry, longestRetry = 500 * time.Millisecond, 15 * time.Second
)

// client makes requests to an API server. It stands in for client-go, whose REST client alone would
// add 2 MB of resident memory to every agent, also where there is no Kubernetes.
type client struct {
	server, tokenFile string
	transport         *http.Transport
}

func newClient(node config.Node) (*client, error) {
	server := strings.TrimSuffix(node.Server, "/")
	if server == "" {
		host, port := os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")
		if host == "" || port == "" {
			return nil, errors.New("server: it is missing, and this is not a pod: give the API server's address")
		}
		server = "https://" + net.JoinHostPort(host, port)
	}
	path := filepath.Join(node.Credentials, "ca.crt")
	certificates, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("credentials: %w: name a directory that holds a service account's token and ca.crt", err)
	}
	authorities := x509.NewCertPool()
	if !authorities.AppendCertsFromPEM(certificates) {
		return nil, fmt.Errorf("credentials: %s holds no certificate: put the cluster's there, as PEM", path)
	}
	// The dialer's keep-alive probes end a watch whose server has vanished without a word.
	return &client{server, filepath.Join(node.Credentials, "token"), &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: authorities}, DialContext: (&net.Dialer{Timeout: 10 * time.Second}).DialContext,
		TLSHandshakeTimeout: patience, ResponseHeaderTimeout: patience, DisableKeepAlives: true, DisableCompression: true,
	}}, nil
}

// refusal is the API server's account of a failure.
type refusal struct {
	Code    int
	Message string
}

func (r *refusal) Error() string { return fmt.Sprintf("status %d: %s", r.Code, r.Message) }

func refused(err error, code int) bool {
	r, ok := errors.AsType[*refusal](err)
	return ok && r.Code == code
}

// send returns the body of a successful reply, which the caller must close.
func (c *client) send(ctx context.Context, method, path string, query url.Values, body []byte) (io.ReadCloser, error) {
	// The kubelet replaces the token before it expires.
	token, err := os.ReadFile(c.tokenFile)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, method, c.server+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.URL.RawQuery = query.Encode()
	request.Header = http.Header{
		"Authorization": {"Bearer " + string(bytes.TrimSpace(token))}, "User-Agent": {"tailor"},
		"Accept": {"application/json"}, "Content-Type": {"application/json"},
	}
	reply, err := c.transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if reply.StatusCode/100 == 2 {
		return reply.Body, nil
	}
	defer reply.Body.Close()
	failure := &refusal{reply.StatusCode, http.StatusText(reply.StatusCode)}
	_ = json.NewDecoder(reply.Body).Decode(failure) // a proxy's is not JSON
	return nil, failure
}

// backoff spaces out attempts, at random, so that a fleet does not return to its server all at once.
type backoff time.Duration

// wait reports false if ctx ends first.
func (b *backoff) wait(ctx context.Context) bool {
	least := min(max(2*time.Duration(*b), firstRetry), longestRetry)
	*b = backoff(least)
	select {
	case <-ctx.Done():
		return false
	case <-time.After(least + rand.N(least)):
		return true
	}
}
