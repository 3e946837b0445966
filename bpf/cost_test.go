package bpf

import (
	"bufio"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/net/http2"
	"golang.org/x/sys/unix"
	"gonum.org/v1/gonum/stat"

	"tailor/internal/cgroupfs"
	"tailor/internal/hist"
	"tailor/internal/testenv"
)

// BenchmarkColdRead reads 16 services, each with requests from 0.1 to 3 ms in every shard, after
// other work has emptied the caches. Hosts with over 32 CPUs have 8 shards.
func BenchmarkColdRead(b *testing.B) {
	for _, shards := range []int{2, 8} {
		for _, requests := range []int{0, 100, 10_000} {
			b.Run(fmt.Sprintf("shards=%d/requests=%d", shards, requests), func(b *testing.B) {
				var readers [16]reader
				var traffic [len(readers)]Traffic
				for i := range readers {
					readers[i] = newReader(make([]socketsShard, shards), Options{}.settings(), 0, 0)
				}
				random, other := rand.New(rand.NewPCG(1, 2)), make([]byte, 128<<20)
				var spent time.Duration
				for b.Loop() {
					for i := range len(readers) * requests {
						bucket := hist.Index(100*time.Microsecond) + random.IntN(5*octaveSize)
						shard := &readers[i%len(readers)].shards[random.IntN(shards)]
						shard.Buckets[bucket]++
						shard.Touched[bucket/octaveSize/8] |= 1 << (bucket / octaveSize % 8 * 8)
					}
					for i := 0; i < len(other); i += 64 {
						other[i]++
					}
					start := time.Now()
					for i := range readers {
						readers[i].read(&traffic[i], time.Hour)
					}
					spent += time.Since(start)
				}
				b.ReportMetric(float64(spent)/float64(b.N), "ns/op")
			})
		}
	}
}

func enableStats(b *testing.B) {
	stats := must(ebpf.EnableStats(unix.BPF_STATS_RUN_TIME))
	b.Cleanup(func() { stats.Close() })
}

func runTime(programs ...*ebpf.Program) (total time.Duration) {
	for _, program := range programs {
		total += must(program.Stats()).Runtime
	}
	return total
}

func stayOn(b *testing.B, cpu int) {
	var set unix.CPUSet
	set.Set(cpu)
	if err := unix.SchedSetaffinity(0, &set); err != nil {
		testenv.Unavailable(b, "needs CPUs 0 and 1: %v", err)
	}
}

// BenchmarkProbe gives the time in the programs for one request, with the client on another CPU.
func BenchmarkProbe(b *testing.B) {
	for _, protocol := range []string{"opaque", "HTTP2"} {
		b.Run(protocol, func(b *testing.B) {
			group := testenv.Scratch(b)
			meter := measure(b, group, Options{})
			client, service := listenIn(b, group, unix.AF_INET, 16).connect()
			request, reply := func(uint32) string { return "request" }, func(uint32) string { return "reply" }
			if protocol == "HTTP2" {
				client.tell(service, http2.ClientPreface)
				request, reply = grpcCall, grpcAnswer
			}
			serve := func(cpu int, e end, play func(socket *os.File, stream uint32)) {
				runtime.LockOSThread()
				stayOn(b, cpu)
				socket := must(e.Conn.(*net.TCPConn).File())
				defer socket.Close()
				check(unix.SetNonblock(int(socket.Fd()), false))
				for i := range uint32(b.N) {
					play(socket, 2*i+1)
				}
			}
			enableStats(b)
			objects := &meter.sockets.objects
			ingress, egress := runTime(objects.TailorIngress), runTime(objects.TailorEgress)
			var received [2][256]byte
			done := make(chan struct{})
			b.ResetTimer()
			go serve(1, service, func(socket *os.File, stream uint32) {
				must(socket.Read(received[0][:]))
				must(socket.WriteString(reply(stream)))
			})
			go func() {
				defer close(done)
				serve(0, client, func(socket *os.File, stream uint32) {
					must(socket.WriteString(request(stream)))
					must(socket.Read(received[1][:]))
				})
			}()
			<-done
			meter.await(b.N, 0, 0)
			b.ReportMetric(float64(runTime(objects.TailorIngress)-ingress)/float64(b.N), "ingress-ns/op")
			b.ReportMetric(float64(runTime(objects.TailorEgress)-egress)/float64(b.N), "egress-ns/op")
		})
	}
}

// redis is a server on CPU 1 that a client on CPU 0 keeps busy.
type redis struct {
	group   *cgroupfs.Scratch
	pid     int
	control end
	answers *bufio.Reader
}

func startRedis(b *testing.B, request ...string) *redis {
	r := &redis{group: testenv.Scratch(b)}
	free := server{must(net.Listen("tcp", "127.0.0.1:0")), b}
	port := strconv.Itoa(int(free.port()))
	check(free.Close())
	start := func(group *cgroupfs.Scratch, cpu, program string, args ...string) int {
		child := group.Command(b.Context(), "taskset", append([]string{"-c", cpu, testenv.Program(b, program)}, args...)...)
		check(child.Start())
		b.Cleanup(func() { _ = child.Wait() }) // the end of the benchmark kills it
		return child.Process.Pid
	}
	r.pid = start(r.group, "1", "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", b.TempDir())
	pollUntil(b, func() string {
		conn, err := net.Dial("tcp", free.Addr().String())
		if err != nil {
			return err.Error()
		}
		r.control, r.answers = free.own(conn), bufio.NewReader(conn)
		return ""
	})
	start(testenv.Scratch(b), "0", "redis-benchmark", append([]string{"-p", port, "-q", "-n", "2000000000"}, request...)...)
	time.Sleep(time.Second)
	return r
}

// info returns the figures that Redis keeps about itself.
func (r *redis) info() map[string]float64 {
	r.control.say("INFO stats cpu\r\nECHO end\r\n")
	figures := map[string]float64{}
	for line := ""; line != "end"; line = strings.TrimSpace(must(r.answers.ReadString('\n'))) {
		name, value, _ := strings.Cut(line, ":")
		figures[name], _ = strconv.ParseFloat(value, 64)
	}
	return figures
}

// sample returns the requests served in each second, and the share of its CPU that Redis used.
func (r *redis) sample() (rate, busy float64) {
	time.Sleep(20 * time.Millisecond)
	before, start := r.info(), time.Now()
	time.Sleep(200 * time.Millisecond)
	after, seconds := r.info(), time.Since(start).Seconds()
	change := func(name string) float64 { return (after[name] - before[name]) / seconds }
	return change("total_commands_processed"), change("used_cpu_sys") + change("used_cpu_user")
}

// readToWrite is the usual way to time a server's requests with bpftrace.
const readToWrite = `BEGIN { printf("ready\n"); }
tracepoint:syscalls:sys_enter_read /pid == $1/ { @start[args->fd] = nsecs; }
tracepoint:syscalls:sys_enter_write /pid == $1 && @start[args->fd]/ { @us = hist((nsecs - @start[args->fd]) / 1000); delete(@start[args->fd]); }`

// startBpftrace gives bpftrace its tracefs in a mount namespace of its own.
func (r *redis) startBpftrace(b *testing.B) (programs []*ebpf.Program, stop func()) {
	const script = `mount -t tmpfs none /sys/kernel/debug && mkdir /sys/kernel/debug/tracing &&
		mount -t tracefs none /sys/kernel/debug/tracing && exec "$@"`
	child := exec.Command("sh", "-c", script, "sh", testenv.Program(b, "bpftrace"), "-q", "-B", "none", "-e", readToWrite, strconv.Itoa(r.pid))
	child.SysProcAttr, child.Stderr = &unix.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}, os.Stderr
	output := must(child.StdoutPipe())
	check(child.Start())
	must(bufio.NewReader(output).ReadString('\n'))
	for _, entry := range must(os.ReadDir(fmt.Sprintf("/proc/%d/fdinfo", child.Process.Pid))) {
		info, _ := os.ReadFile(fmt.Sprintf("/proc/%d/fdinfo/%s", child.Process.Pid, entry.Name()))
		var id ebpf.ProgramID
		if _, rest, ok := strings.Cut(string(info), "prog_id:"); ok && strings.Contains(string(info), "prog_tag") {
			must(fmt.Sscan(rest, &id))
			programs = append(programs, must(ebpf.NewProgramFromID(id)))
		}
	}
	return programs, func() {
		check(child.Process.Kill())
		_ = child.Wait() // it was killed
		for _, program := range programs {
			program.Close()
		}
	}
}

// BenchmarkRedis sets the socket programs beside bpftrace. Each round measures throughput before,
// with and after each of them, and then the time that their programs take.
func BenchmarkRedis(b *testing.B) {
	sockets := ownSockets(b)
	r := startRedis(b, "-t", "get")
	// The kernel starts to sample once a read has shown it the rate.
	attach := func(read bool) func(*testing.B) ([]*ebpf.Program, func()) {
		return func(*testing.B) ([]*ebpf.Program, func()) {
			probe := must(sockets.Attach(r.group.Dir(), Options{Percentile: 99}))
			if time.Sleep(30 * time.Millisecond); read {
				probe.Read(new(Traffic))
			}
			time.Sleep(50 * time.Millisecond)
			return []*ebpf.Program{sockets.objects.TailorIngress, sockets.objects.TailorEgress}, func() { check(probe.Close()) }
		}
	}
	tools := []struct {
		name        string
		start       func(*testing.B) ([]*ebpf.Program, func())
		lost, spent []float64
	}{
		{name: "bpftrace", start: r.startBpftrace},
		{name: "tailor", start: attach(true)},
		{name: "unsampled", start: attach(false)},
	}
	var rates, busyShares []float64
	for b.Loop() {
		before, busy := r.sample()
		rates, busyShares = append(rates, before), append(busyShares, busy)
		for i := range tools {
			tool := &tools[i]
			programs, stop := tool.start(b)
			with, _ := r.sample()

			stats := must(ebpf.EnableStats(unix.BPF_STATS_RUN_TIME))
			spent, served := runTime(programs...), r.info()["total_commands_processed"]
			time.Sleep(50 * time.Millisecond)
			spent, served = runTime(programs...)-spent, r.info()["total_commands_processed"]-served
			check(stats.Close())
			stop()

			after, _ := r.sample()
			tool.lost = append(tool.lost, 100*(1-2*with/(before+after)))
			tool.spent = append(tool.spent, float64(spent)/served)
			before = after
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(stat.Mean(rates, nil), "requests/s")
	b.ReportMetric(100*stat.Mean(busyShares, nil), "redis-cpu-%")
	for _, tool := range tools {
		lost, deviation := stat.MeanStdDev(tool.lost, nil)
		b.ReportMetric(stat.Mean(tool.spent, nil), tool.name+"-ns/request")
		b.ReportMetric(lost, tool.name+"-lost-%")
		b.ReportMetric(2*deviation/math.Sqrt(float64(b.N)), tool.name+"-lost-±%")
	}
}
