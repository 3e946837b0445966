// Hardware events, where the host has a PMU. A CPU's counters know nothing of cgroups, so they have
// to be read where one cgroup's stint on it ends and another's begins.
#pragma once

#include "slots.h"

#define EVENTS 9
#define CURRENT_CPU 0xffffffffull

// Reading nine events takes microseconds where a hypervisor traps each read, so only some stints on
// a CPU are sampled: after one, the slot rests for this many times as long as the reading took.
#define REST_PER_READ 1000
#define LONGEST_REST_NS 100000000ull

struct bpf_perf_event_value {
	__u64 counter;
	__u64 enabled;
	__u64 running;
};

// A count, and the nanoseconds for which it was really being counted.
struct sample {
	__u64 count;
	__u64 ns;
};

// Only its own CPU writes a row.
struct cpu_row {
	__u32 slot; // of the thread that is running
	__u32 sampling; // the events whose start is valid, one bit each
	__u64 timer_runs;
	__u64 rest_until[SLOTS];
	struct sample start[EVENTS];
};

struct event_row {
	struct sample events[EVENTS];
};

// The loader gives this a row for each CPU.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__type(key, __u32);
	__type(value, struct cpu_row);
} cpu_rows SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, SLOTS);
	__type(key, __u32);
	__type(value, struct event_row);
} event_rows SEC(".maps");

// One map for each event, indexed by CPU.
struct perf_events {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
	__type(key, __u32);
	__type(value, __u32);
};
struct perf_events cycles SEC(".maps"), instructions SEC(".maps"), cache_misses SEC(".maps"),
	ref_cycles SEC(".maps"), branches SEC(".maps"), branch_misses SEC(".maps"), l1d_misses SEC(".maps"),
	l1i_misses SEC(".maps"), micro_ops SEC(".maps");

// In the order of package pmu. The verifier wants each call to a helper to name one map.
#define FOR_EACH_EVENT(action)                                                                         \
	action(0, &cycles), action(1, &instructions), action(2, &cache_misses), action(3, &ref_cycles), \
		action(4, &branches), action(5, &branch_misses), action(6, &l1d_misses),                \
		action(7, &l1i_misses), action(8, &micro_ops)

const volatile __u32 event_mask;
const volatile bool can_read_times;

static __always_inline struct cpu_row *this_row(void)
{
	__u32 cpu = bpf_get_smp_processor_id();
	return bpf_map_lookup_elem(&cpu_rows, &cpu);
}

static __always_inline bool read_event(void *map, struct sample *sample)
{
	if (can_read_times) {
		struct bpf_perf_event_value value;
		if (bpf_perf_event_read_value(map, CURRENT_CPU, &value, sizeof(value)))
			return false;
		*sample = (struct sample){value.counter, value.running};
		return true;
	}
	// The loader has pinned the events, so each counts all the time or fails to be read.
	*sample = (struct sample){bpf_perf_event_read(map, CURRENT_CPU), bpf_ktime_get_ns()};
	return sample->count < (__u64)-4095;
}

static __always_inline void start_event(struct cpu_row *row, __u32 event, void *map)
{
	if (event_mask >> event & 1 && read_event(map, &row->start[event]))
		row->sampling |= 1 << event;
}

static __always_inline void finish_event(struct cpu_row *row, struct event_row *sums, __u32 event, void *map)
{
	struct sample end, *start = &row->start[event];
	if (!(event_mask >> event & 1) || !(row->sampling >> event & 1) || !read_event(map, &end))
		return;
	// An event that was reopened since the start has gone backwards.
	if (end.count < start->count || end.ns <= start->ns)
		return;
	__sync_fetch_and_add(&sums->events[event].count, end.count - start->count);
	__sync_fetch_and_add(&sums->events[event].ns, end.ns - start->ns);
}

// The verifier checks a global function once, and not once for every path that leads to it.
__noinline int start_sample(__u32 slot)
{
	struct cpu_row *row = this_row();
	__u64 now = bpf_ktime_get_ns(), index = slot;
	barrier_var(index);
	if (!row || index >= SLOTS || now < row->rest_until[index])
		return 0;
#define START(event, map) start_event(row, event, map)
	FOR_EACH_EVENT(START);
	__u64 rest = (bpf_ktime_get_ns() - now) * REST_PER_READ;
	row->rest_until[index] = now + (rest < LONGEST_REST_NS ? rest : LONGEST_REST_NS);
	return 0;
}

__noinline int finish_sample(__u32 slot)
{
	struct cpu_row *row = this_row();
	struct event_row *sums = bpf_map_lookup_elem(&event_rows, &slot);
	if (!row || !sums)
		return 0;
#define FINISH(event, map) finish_event(row, sums, event, map)
	FOR_EACH_EVENT(FINISH);
	row->sampling = 0;
	return 0;
}

static __always_inline __u32 slot_of_running(struct task_struct *task)
{
	if (!task->pid)
		return UNTRACKED;
	struct cgroup *cgroup = task->cgroups->dfl_cgrp;
	return slot_of(cgroup, cgroup->kn->id);
}

// Ends the stint of the slot that had the CPU, and begins one for the given slot.
static __always_inline void hand_over(struct cpu_row *row, __u32 slot)
{
	if (row->sampling)
		finish_sample(row->slot);
	row->slot = slot;
	if (slot != UNTRACKED)
		start_sample(slot);
}

// The cgroup-switch perf event would be called less often, but it costs more than twice as much, and
// on some hosts it never fires.
SEC("tp_btf/sched_switch")
int on_switch(__u64 *arguments)
{
	__u32 slot = slot_of_running((struct task_struct *)arguments[2]);
	struct cpu_row *row = this_row();
	if (row && slot != row->slot)
		hand_over(row, slot);
	return 0;
}

// Each CPU's own clock event cuts short the stint of a thread that never leaves it.
SEC("perf_event")
int on_timer(void *context)
{
	struct cpu_row *row = this_row();
	if (!row)
		return 0;
	row->timer_runs++;
	hand_over(row, slot_of_running(bpf_get_current_task_btf()));
	return 0;
}
