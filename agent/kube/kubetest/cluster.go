// Package kubetest runs a real etcd and kube-apiserver on loopback, for tests.
package kubetest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"tailor/internal/testenv"
)

// Node is the name of the cluster's node.
const Node = "node-1"

// Cluster is a control plane that ends with its test. It has no controllers, scheduler or kubelet.
type Cluster struct {
	t   testing.TB
	dir string
	// Address is the API server's, and Certificate the file that vouches for it.
	Address, Certificate string
	// Token is an administrator's, and Kubeconfig a file that holds it.
	Token, Kubeconfig string
	// StopServer kills the API server, until StartServer.
	StopServer func()

	etcd string
}

// Start returns a cluster whose default namespace is ready for pods.
func Start(t testing.TB) *Cluster {
	t.Helper()
	testenv.Program(t, "kube-apiserver")
	testenv.Program(t, "kubectl")
	c := &Cluster{t: t, dir: t.TempDir(), Token: rand.Text()}
	addresses := c.freeAddresses(3)
	c.Address, c.etcd, c.Certificate = addresses[0], "http://"+addresses[1], filepath.Join(c.dir, "apiserver.crt")

	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	c.must(err)
	der, err := x509.MarshalECPrivateKey(key)
	c.must(err)
	c.write("accounts.key", string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})))
	c.write("tokens", c.Token+",admin,admin,system:masters\n")
	c.Kubeconfig = c.write("kubeconfig", c.KubeconfigFor(c.Address, c.Certificate))

	c.Run("etcd", "--data-dir=etcd", "--listen-client-urls="+c.etcd, "--advertise-client-urls="+c.etcd, "--listen-peer-urls=http://"+addresses[2])
	c.StartServer()
	c.Until("the default namespace takes a service account", func() bool {
		_, err := c.Try("", "create", "serviceaccount", "default")
		return err == nil
	})
	return c
}

// KubeconfigFor returns an administrator's kubeconfig for a client that sees the server at another address.
func (c *Cluster) KubeconfigFor(address, certificate string) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Config, current-context: a, contexts: [{name: a, context: {cluster: a, user: a}}],
		clusters: [{name: a, cluster: {server: "https://%s", certificate-authority: %q}}], users: [{name: a, user: {token: %q}}]}`,
		address, certificate, c.Token)
}

// StartServer starts the API server and waits until it is ready.
func (c *Cluster) StartServer() {
	c.t.Helper()
	host, port, _ := net.SplitHostPort(c.Address)
	c.StopServer = c.Run("kube-apiserver", "--etcd-servers="+c.etcd, "--cert-dir=.",
		"--bind-address="+host, "--advertise-address="+host, "--secure-port="+port, "--endpoint-reconciler-type=none",
		"--token-auth-file=tokens", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.96.0.0/24",
		"--service-account-issuer=tailor", "--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key")
	c.Until("the API server is ready", func() bool {
		connection, err := net.Dial("tcp", c.Address)
		if err == nil {
			connection.Close()
			_, err = c.Try("", "get", "--raw=/readyz")
		}
		return err == nil
	})
}

// Run starts a program in the cluster's directory. It is killed by stop, or when the test ends.
func (c *Cluster) Run(program string, args ...string) (stop func()) {
	c.t.Helper()
	cmd := exec.Command(testenv.Program(c.t, program), args...)
	log, err := os.Create(filepath.Join(c.dir, program+".log"))
	c.must(err)
	defer log.Close()
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = c.dir, log, log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	c.must(cmd.Start())
	stop = sync.OnceFunc(func() {
		_, _ = cmd.Process.Kill(), cmd.Wait()
		if text, _ := os.ReadFile(log.Name()); c.t.Failed() {
			c.t.Logf("the end of %s's log:\n%s", program, text[max(len(text)-500, 0):])
		}
	})
	c.t.Cleanup(stop)
	return stop
}

// Try runs kubectl as an administrator, and returns what it prints.
func (c *Cluster) Try(input string, args ...string) (string, error) {
	cmd := exec.Command("kubectl", append([]string{"--kubeconfig", c.Kubeconfig, "--cache-dir", filepath.Join(c.dir, "cache")}, args...)...)
	cmd.Stdin = strings.NewReader("---\n" + input) // or YAML that starts with a brace is taken for JSON
	output, err := cmd.Output()
	if exit, failed := errors.AsType[*exec.ExitError](err); failed {
		err = fmt.Errorf("kubectl %s: %w\n%s", strings.Join(args, " "), err, exit.Stderr)
	}
	return strings.TrimSpace(string(output)), err
}

// Kubectl is Try for a command that has to succeed.
func (c *Cluster) Kubectl(input string, args ...string) string {
	c.t.Helper()
	output, err := c.Try(input, args...)
	c.must(err)
	return output
}

// Credentials returns a directory with those of the service account that the manifests make, once it works.
func (c *Cluster) Credentials() string {
	c.t.Helper()
	c.Until("the agent's role is in force", func() bool {
		_, err := c.Try("", "auth", "can-i", "create", "events", "--as=system:serviceaccount:tailor:tailor")
		return err == nil
	})
	c.write("token", c.Kubectl("", "create", "token", "tailor", "--namespace=tailor"))
	c.must(os.Link(c.Certificate, filepath.Join(c.dir, "ca.crt")))
	return c.dir
}

// Events returns the messages of tailor's events about a pod of the default namespace.
func (c *Cluster) Events(pod string) []string {
	c.t.Helper()
	lines := c.Kubectl("", "get", "events", "--field-selector=source=tailor,involvedObject.name="+pod, `-o=jsonpath={range .items[*]}{.message}{"\n"}{end}`)
	return strings.FieldsFunc(lines, func(r rune) bool { return r == '\n' })
}

// Until polls for a condition, for at least five minutes.
func (c *Cluster) Until(what string, holds func() bool) {
	c.t.Helper()
	for range 600 {
		if holds() {
			return
		}
		time.Sleep(500 * time.Millisecond)
	}
	c.t.Fatal("gave up waiting until", what)
}

func (c *Cluster) must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

func (c *Cluster) write(name, text string) string {
	path := filepath.Join(c.dir, name)
	c.must(os.WriteFile(path, []byte(text), 0o600))
	return path
}

func (c *Cluster) freeAddresses(count int) (addresses []string) {
	for range count {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		c.must(err)
		defer listener.Close()
		addresses = append(addresses, listener.Addr().String())
	}
	return addresses
}
