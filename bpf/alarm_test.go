package bpf

import (
	"errors"
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"tailor/internal/testenv"
)

// spinningExchange makes a request that keeps the thread which answers it busy.
func spinningExchange(client, service end, busy time.Duration) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	client.tell(service, "request")
	for start := time.Now(); time.Since(start) < busy; {
		continue
	}
	service.tell(client, "reply")
}

// raised returns the alarms that are waiting.
func raised(sockets *Sockets) (alarms []Alarm) {
	for sockets.alarms.AvailableBytes() > 0 {
		alarms = append(alarms, must(sockets.WaitAlarm()))
	}
	return alarms
}

func TestAlarmNamesTheServiceThatIsLate(t *testing.T) {
	sockets := ownSockets(t)
	late, unalarmed := testenv.Scratch(t), testenv.Scratch(t)
	meter := measureWith(t, sockets, late, Options{Target: 100 * time.Microsecond, Percentile: 99})
	measureWith(t, sockets, unalarmed, Options{Target: 100 * time.Microsecond})
	client, service := listenIn(t, late, unix.AF_INET, 16).connect()
	otherClient, otherService := listenIn(t, unalarmed, unix.AF_INET, 16).connect()

	spinningExchange(client, service, work)
	if alarms := raised(sockets); len(alarms) > 0 {
		t.Fatal("one slow request raised the alarm")
	}

	start := time.Now()
	var alarms []Alarm
	pollUntil(t, func() string {
		for range 50 {
			spinningExchange(client, service, 500*time.Microsecond)
			spinningExchange(otherClient, otherService, 500*time.Microsecond)
		}
		alarms = append(alarms, raised(sockets)...)
		return unless(len(alarms) >= 3, "late requests raise no alarm")
	})
	for i, alarm := range alarms {
		if alarm.Probe != meter.Probe || alarm.At.Before(start) || time.Until(alarm.At) > time.Second {
			t.Errorf("alarm %d is for probe %d at %v, want %d after %v", i, alarm.Probe.id, alarm.At, meter.id, start)
		}
	}
	if most := int(time.Since(start)/(20*time.Millisecond)) + 1; len(alarms) > most {
		t.Errorf("%d alarms in %v, want at most %d", len(alarms), time.Since(start), most)
	}
}

func TestAllowanceFollowsTheRate(t *testing.T) {
	shards := make([]socketsShard, 2)
	reader := newReader(shards, Options{Percentile: 99}.settings(), 99, 0)
	var traffic Traffic
	shards[1].Buckets[0], shards[1].Touched[0] = 50_000, 1
	for second, want := range []uint32{50, minLateAllowed} {
		reader.read(&traffic, time.Duration(second+1)*time.Second)
		if got := shards[0].Settings.LateAllowed; got != want {
			t.Errorf("after %d requests in a second, %d may be late in %v, want %d", traffic.Latency.Count(), got, alarmWindow, want)
		}
	}
}

func TestWaitingForOthersRaisesNoAlarm(t *testing.T) {
	sockets := ownSockets(t)
	group := testenv.Scratch(t)
	measureWith(t, sockets, group, Options{Target: time.Millisecond, Percentile: 99})
	server := listenIn(t, group, unix.AF_INET, 16)
	var clients, services [4]end
	for i := range clients {
		clients[i], services[i] = server.connect()
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	// On a busy machine a thread that wakes does wait for a CPU, and then the alarm is right.
	pollUntil(t, func() string {
		for i := range clients {
			clients[i].tell(services[i], "request")
		}
		time.Sleep(10 * work)
		for i := range clients {
			services[i].tell(clients[i], "reply")
		}
		return unless(len(raised(sockets)) == 0, "a server that slept raised the alarm")
	})
}

func TestCloseEndsTheWaitForAnAlarm(t *testing.T) {
	sockets := ownSockets(t)
	ended := make(chan error)
	go func() {
		_, err := sockets.WaitAlarm()
		ended <- err
	}()
	check(sockets.Close())
	if err := <-ended; !errors.Is(err, os.ErrClosed) {
		t.Errorf("the wait ended with %v", err)
	}
}
