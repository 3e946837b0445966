package loadgen

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// brief is a run that waits as long as it takes for its replies.
func brief(t *testing.T, url string) Config {
	t.Helper()
	target, err := ParseTarget(url, "")
	if err != nil {
		t.Fatal(err)
	}
	return Config{
		Target: target, Schedule: Schedule{Steady(200, 250*time.Millisecond)}, Seed: 1,
		Connections: 2, Depth: 1, Percentile: 99, Latency: time.Minute, Drain: time.Minute,
	}
}

func scheduled(c Config) uint64 { return uint64(len(slices.Collect(c.Schedule.Arrivals(c.Seed)))) }

// lineServer calls answer for each line that it receives.
func lineServer(t *testing.T, answer func(net.Conn)) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				for lines := bufio.NewScanner(conn); lines.Scan(); {
					answer(conn)
				}
			}()
		}
	}()
	return "bench://" + listener.Addr().String()
}

func TestSlowServerDoesNotSlowTheLoad(t *testing.T) {
	const pause = 20 * time.Millisecond
	config := brief(t, lineServer(t, func(conn net.Conn) {
		time.Sleep(pause)
		_, _ = io.WriteString(conn, "done\n")
	}))
	config.Connections = 1
	result, err := Run(t.Context(), config)
	if want := scheduled(config); err != nil || result.Requests != want || result.Answered != want {
		t.Fatalf("%+v, %v; want %d requests answered", result, err, want)
	}
	// The last request was due within the schedule, and waited for all the others.
	queued := time.Duration(result.Requests)*pause - config.Schedule.Length()
	if result.P999.Duration() < queued*9/10 || result.FromWrite.P50 >= result.P50 || result.Held == 0 {
		t.Errorf("%+v hides a wait of %v in the generator", result, queued)
	}
}

func TestTheKernelsTimestampSplitsTheLatency(t *testing.T) {
	const pause = 2 * time.Millisecond
	config := brief(t, lineServer(t, func(conn net.Conn) {
		time.Sleep(pause)
		_, _ = io.WriteString(conn, "done\n")
	}))
	config.Spin = true
	r, err := Run(t.Context(), config)
	if err != nil || r.Answered != scheduled(config) || r.Stamped.P50.Duration() < pause || r.Stamped.P50 > r.P999 || r.Own.P50 <= 0 {
		t.Errorf("%+v, %v", r, err)
	}
}

func TestUnansweredRequestsAreLate(t *testing.T) {
	config := brief(t, lineServer(t, func(net.Conn) {}))
	config.Drain = 100 * time.Millisecond
	result, err := Run(t.Context(), config)
	if err != nil || result.Requests != scheduled(config) || result.Answered != 0 || result.QoS != 0 || result.P50.Duration() < config.Drain {
		t.Errorf("%+v, %v", result, err)
	}
}

func TestCancelledRunReturnsWhatItHas(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	config := brief(t, lineServer(t, func(net.Conn) { cancel() }))
	config.Schedule = Schedule{Steady(100, time.Hour)}
	if result, err := Run(ctx, config); err != nil || result.Requests == 0 {
		t.Errorf("%+v, %v", result, err)
	}
}

func TestWrongServersAreErrors(t *testing.T) {
	missing := httptest.NewServer(http.NotFoundHandler())
	defer missing.Close()
	for want, url := range map[string]string{
		"what?": lineServer(t, func(conn net.Conn) { _, _ = io.WriteString(conn, "what?\n") }),
		"404":   missing.URL,
	} {
		if _, err := Run(t.Context(), brief(t, url)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v, want an error with %q", url, err, want)
		}
	}
}

func TestHTTPCountsAgreeWithTheServer(t *testing.T) {
	for name, c := range map[string]struct {
		scheme  string
		depth   int
		closing bool
	}{
		"plain": {"http", 1, false}, "pipelined": {"http", 4, false}, "no keep-alive": {"http", 1, true},
		"TLS": {"https", 1, false}, "streams": {"h2c", 8, false}, "TLS streams": {"h2", 8, false},
	} {
		t.Run(name, func(t *testing.T) {
			var served atomic.Uint64
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				served.Add(1)
				_, _ = w.Write(make([]byte, 40_000))
			}))
			defer server.Close()
			server.Config.SetKeepAlivesEnabled(!c.closing)
			server.EnableHTTP2 = c.scheme == "h2"
			if c.scheme == "h2c" {
				server.Config.Protocols = new(http.Protocols)
				server.Config.Protocols.SetUnencryptedHTTP2(true)
			}
			if protocols[c.scheme].tls != "" {
				server.StartTLS()
			} else {
				server.Start()
			}
			config := brief(t, c.scheme+"://"+server.Listener.Addr().String())
			config.Depth = c.depth
			result, err := Run(t.Context(), config)
			if want := scheduled(config); err != nil || result.Answered != want || served.Load() != want || result.QoS != 1 {
				t.Errorf("%+v, %v; the server saw %d of %d", result, err, served.Load(), want)
			}
		})
	}
}

// Parsing opens no socket, so the refused addresses are never contacted.
func TestOnlyLoopbackIsATarget(t *testing.T) {
	for url, allowed := range map[string]bool{
		"redis://127.0.0.1:1": true, "redis://127.8.9.1:1": true, "http://[::1]:1/a": true, "http://localhost:1": true,
		"http://192.0.2.1:1": false, "http://0.0.0.0:1": false, "http://[2001:db8::1]:1": false, "http://localhost.invalid:1": false,
		"http://127.0.0.1": false, "ftp://127.0.0.1:1": false, "127.0.0.1:1": false, "http://127.0.0.1:99999": false,
	} {
		if _, err := ParseTarget(url, ""); (err == nil) != allowed {
			t.Errorf("%s: %v", url, err)
		}
	}
}

func TestRepliesAreReadToTheirLastByte(t *testing.T) {
	for reply, skip := range map[string]func(*bufio.Reader) error{
		"+PONG\r\n": skipRedisReply,
		"*3\r\n$4\r\na\r\nb\r\n*2\r\n:1\r\n$-1\r\n*0\r\n": skipRedisReply,
		"VALUE k 0 5\r\nEND\r\n\r\nEND\r\n":               skipMemcachedReply,
		"D\x00\x00\x00\x05ZZ\x00\x00\x00\x05I":            skipPostgresReply,
	} {
		r := bufio.NewReader(strings.NewReader(reply + "next"))
		err := skip(r)
		if rest, _ := io.ReadAll(r); err != nil || string(rest) != "next" {
			t.Errorf("%q left %q, %v", reply, rest, err)
		}
		if skip(bufio.NewReader(strings.NewReader(reply[:len(reply)-1]))) == nil {
			t.Errorf("%q was complete without its last byte", reply)
		}
	}
}

func TestPercentilesAreExactUntilThereAreTooMany(t *testing.T) {
	var s samples
	for i := range 1000 {
		s.add(time.Duration(1000-i) * time.Microsecond)
	}
	if got, want := s.percentiles(), (Percentiles{500, 900, 990, 999}); got != want {
		t.Errorf("got %v, want %v", got, want)
	}
	for range 2 * exactLimit {
		s.add(time.Duration(s.all.Count()) * time.Microsecond)
	}
	if got, want := s.percentiles().P90, 0.9*Micros(s.all.Count()); got < want*0.97 || got > want*1.03 || len(s.exact) > exactLimit {
		t.Errorf("p90 is %v from %d kept samples, want about %v", got, len(s.exact), want)
	}
}
