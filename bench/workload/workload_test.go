package workload

import (
	"context"
	"io"
	"net"
	"strings"
	"testing"
	"time"
)

func TestServiceAnswersEveryLineHoweverItIsSplit(t *testing.T) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	stopped := make(chan error, 1)
	go func() {
		stopped <- Service{Set: NewWorkingSet(4096), Steps: 100, Spread: DefaultSpread, Workers: 2}.Serve(ctx, listener)
	}()
	for _, pieces := range [][]string{{"request\n"}, {"req", "uest\n"}, {"\n\n\n"}, {strings.Repeat("a long request\n", 50)}} {
		conn, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
		if err != nil {
			t.Fatal(err)
		}
		for _, piece := range pieces {
			if _, err := io.WriteString(conn, piece); err != nil {
				t.Fatal(err)
			}
		}
		if err := conn.CloseWrite(); err != nil {
			t.Fatal(err)
		}
		got, err := io.ReadAll(conn)
		if want := strings.Repeat("done\n", strings.Count(strings.Join(pieces, ""), "\n")); err != nil || string(got) != want {
			t.Errorf("%q got %q, %v", pieces, got, err)
		}
		conn.Close()
	}
	stop()
	if err := <-stopped; err != nil {
		t.Error(err)
	}
}

func TestEveryJobTouchesItsMemoryOrComputes(t *testing.T) {
	for name, job := range jobs {
		memory, fresh := NewWorkingSet(4096), NewWorkingSet(4096)
		state := job.unit(memory, 1)
		if touched := memory[7] != fresh[7]; touched != (job.bytes > 0) || !touched && state == 1 {
			t.Errorf("%s: touched memory: %v, state %d", name, touched, state)
		}
	}
}

func TestBatchReportsGrowingWorkAndATotal(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var last BatchProgress
	err := Batch{Kind: "cpu", Workers: 2, Every: time.Millisecond}.Run(ctx, func(p BatchProgress) {
		if p.Work < last.Work || last.Total {
			t.Errorf("%+v follows %+v", p, last)
		}
		if last = p; p.Work > 10 {
			stop()
		}
	})
	if err != nil || !last.Total {
		t.Errorf("ended with %+v, %v", last, err)
	}
}
