// Charges CPU time, run-queue wait and hardware events to the nearest tracked cgroup of each thread.
//
// on_switch sees every context switch, so it does as little as it can for threads that are not
// tracked. on_timer, which each CPU's own clock event drives, catches up with what no switch shows:
// a thread that never leaves its CPU, and one that never gets it.
#include "kernel.h"

#define SLOT_BITS 9
#define SLOTS (1 << SLOT_BITS)
#define SLOT_IDLE 0
#define SLOT_UNTRACKED 1
#define EVENTS 9
#define CURRENT_CPU 0xffffffffull

#define CACHED_CGROUPS 4096
#define CACHED_THREADS 8192
#define DEEPEST_CGROUP 32
#define LONGEST_WALK 32

// Reading nine events takes microseconds where a hypervisor traps each read, so only some stints on
// a CPU are sampled: after one, the slot rests for this many times as long as the reading took.
#define REST_PER_READ 1000
#define LONGEST_REST_NS 100000000ull

struct list_head {
	struct list_head *prev;
} __relocated;

struct rq {
	__u64 clock;
	__u64 clock_task;
	struct list_head cfs_tasks;
} __relocated;

struct cfs_rq {
	struct rq *rq;
} __relocated;

struct sched_entity {
	struct list_head group_node;
	struct cfs_rq *cfs_rq;
} __relocated;

struct sched_info {
	unsigned long long run_delay;
	unsigned long long last_queued;
} __relocated;

struct kernfs_node {
	__u64 id;
} __relocated;

struct cgroup_subsys_state {
	struct cgroup *cgroup;
	struct cgroup_subsys_state *parent;
} __relocated;

struct cgroup {
	struct cgroup_subsys_state self;
	struct kernfs_node *kn;
} __relocated;

struct css_set {
	struct cgroup *dfl_cgrp;
} __relocated;

struct task_struct {
	unsigned int __state;
	int pid;
	struct sched_entity se;
	struct sched_info sched_info;
	struct css_set *cgroups;
} __relocated;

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

// A stopwatch is one word, so that a reader needs no lock: twice the nanoseconds so far, or, while it
// runs, twice (those less the time of the start) plus one. The reader then adds the time itself.
typedef __s64 stopwatch;

struct usage {
	stopwatch cpu;
	__u64 wait_ns;
};

// Only its own CPU writes a row.
struct cpu_row {
	__u32 slot; // of the thread that is running
	__u32 sampling; // the events whose start is valid, one bit each
	// Time taken by the hypervisor and, where the kernel counts it apart, by interrupts. Stopwatches
	// run on the monotonic clock less this, which is how cpu.stat counts.
	__u64 lost_ns;
	stopwatch busy;
	__u64 timer_runs;
	// The monotonic clock less the scheduler's, measured at the first switch after each timer.
	__u64 skew_ns;
	__u64 skew_is_fresh;
	struct usage slots[SLOTS];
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

// From cgroup id to slot.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, SLOTS);
	__type(key, __u64);
	__type(value, __u32);
} tracked SEC(".maps");

const volatile __u32 event_mask;
const volatile bool can_read_times;
const volatile __u64 timer_ns;

// The loader changes this after each change to tracked, which empties both caches.
volatile __u32 generation;

// Each entry holds a cgroup's id, the generation and the slot.
static __u64 cached_slots[CACHED_CGROUPS];

// How much of each thread's wait has been charged.
static struct charged {
	__u64 tag;
	__u64 wait_ns;
} cached_waits[CACHED_THREADS];

static __always_inline struct cpu_row *this_row(void)
{
	__u32 cpu = bpf_get_smp_processor_id();
	return bpf_map_lookup_elem(&cpu_rows, &cpu);
}

static __always_inline __u64 cache_tag(__u64 id)
{
	return id << 32 | (__u32)(generation << SLOT_BITS);
}

static __always_inline __u32 find_slot(struct cgroup *cgroup)
{
	for (int depth = 0; depth < DEEPEST_CGROUP && cgroup; depth++) {
		__u64 id = BPF_CORE_READ(cgroup, kn, id);
		__u32 *slot = bpf_map_lookup_elem(&tracked, &id);
		if (slot)
			return *slot;
		cgroup = BPF_CORE_READ(cgroup, self.parent, cgroup);
	}
	return SLOT_UNTRACKED;
}

static __always_inline __u32 slot_of(struct cgroup *cgroup, __u64 id)
{
	__u64 *cached = &cached_slots[id % CACHED_CGROUPS];
	__u64 tag = cache_tag(id);
	__u64 slot = *(volatile __u64 *)cached ^ tag;
	if (unlikely(slot >= SLOTS)) {
		slot = find_slot(cgroup);
		*cached = tag | slot;
	}
	return slot;
}

static __always_inline __u32 slot_of_task(struct task_struct *task)
{
	if (!task->pid)
		return SLOT_IDLE;
	struct cgroup *cgroup = task->cgroups->dfl_cgrp;
	return slot_of(cgroup, cgroup->kn->id);
}

static __always_inline struct usage *usage_of(struct cpu_row *row, __u32 slot)
{
	barrier_var(slot); // keeps the mask, which the verifier needs to see
	return &row->slots[slot % SLOTS];
}

// Charges what a queued thread has waited since it was last charged. The kernel moves the wait into
// run_delay when the thread changes queue, so the present wait alone would miss some.
static __always_inline void charge_wait(struct usage *usage, __u32 pid, __u64 run_delay, __s64 waiting)
{
	if (waiting < 0)
		waiting = 0;
	struct charged *charged = &cached_waits[pid % CACHED_THREADS];
	__u64 tag = cache_tag(pid), total = run_delay + waiting;
	if (charged->tag == tag && charged->wait_ns <= total)
		usage->wait_ns += total - charged->wait_ns;
	else // anything older was charged by the timer, or predates tracking
		usage->wait_ns += (__u64)waiting < timer_ns ? waiting : timer_ns;
	*charged = (struct charged){tag, total};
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

static __always_inline void set_running(stopwatch *watch, bool running, __u64 now)
{
	// One load and one store, since the timer can interrupt catch_up.
	stopwatch before = *(volatile stopwatch *)watch;
	if ((before & 1) != running)
		*watch = before + (running ? 1 - 2 * now : 2 * now - 1);
}

// Ends the stint of the slot that had the CPU, and begins one for the given slot.
static __always_inline void hand_over(struct cpu_row *row, __u32 slot, struct rq *rq, __u64 monotonic)
{
	if (event_mask && row->sampling)
		finish_sample(row->slot);
	row->lost_ns = rq->clock - rq->clock_task;
	__u64 now = monotonic - row->lost_ns;

	set_running(&row->busy, slot != SLOT_IDLE, now);
	if (row->slot != slot && row->slot > SLOT_UNTRACKED)
		set_running(&usage_of(row, row->slot)->cpu, false, now);
	row->slot = slot;
	if (slot <= SLOT_UNTRACKED)
		return;
	set_running(&usage_of(row, slot)->cpu, true, now);
	if (event_mask)
		start_sample(slot);
}

// The cgroup-switch perf event would be called less often, but it misses threads of one cgroup that
// wait for each other, and on some hosts it never fires.
SEC("tp_btf/sched_switch")
int on_switch(__u64 *arguments)
{
	struct task_struct *next = (struct task_struct *)arguments[2];
	__u32 slot = slot_of_task(next);
	struct cpu_row *row = this_row();
	if (!row || likely(slot == row->slot && slot <= SLOT_UNTRACKED))
		return 0;

	struct rq *rq = next->se.cfs_rq->rq;
	__u64 queued = next->sched_info.last_queued;
	if (slot > SLOT_UNTRACKED && queued)
		charge_wait(usage_of(row, slot), next->pid, next->sched_info.run_delay, rq->clock - queued);
	if (slot == row->slot)
		return 0;
	// Like cpu.stat, go by the scheduler's clock, which starts a stint at the wake-up that led to it.
	if (unlikely(!row->skew_is_fresh)) {
		row->skew_ns = bpf_ktime_get_ns() - rq->clock;
		row->skew_is_fresh = true;
	}
	hand_over(row, slot, rq, rq->clock + row->skew_ns);
	return 0;
}

// Between switches the scheduler's clock is up to a tick old.
static __always_inline void notice(struct cpu_row *row, struct task_struct *current)
{
	hand_over(row, slot_of_task(current), current->se.cfs_rq->rq, bpf_ktime_get_ns());
	row->skew_is_fresh = false;
}

// The loader runs this on a CPU to make it notice, at once, a change in what is tracked.
SEC("raw_tp")
int catch_up(void *context)
{
	struct cpu_row *row = this_row();
	if (row)
		notice(row, bpf_get_current_task_btf());
	return 0;
}

// Charges a thread on this CPU's run queue, if it is waiting.
__noinline int charge_queued(__u64 address, __u64 clock)
{
	struct task_struct *task = (struct task_struct *)address;
	struct cpu_row *row = this_row();
	__u64 queued = BPF_CORE_READ(task, sched_info.last_queued);
	// A thread that has gone to sleep can linger on the queue.
	if (!row || !queued || BPF_CORE_READ(task, __state))
		return 0;
	struct cgroup *cgroup = BPF_CORE_READ(task, cgroups, dfl_cgrp);
	__u32 slot = slot_of(cgroup, BPF_CORE_READ(cgroup, kn, id));
	if (slot > SLOT_UNTRACKED)
		charge_wait(usage_of(row, slot), BPF_CORE_READ(task, pid), BPF_CORE_READ(task, sched_info.run_delay),
			    clock - queued);
	return 0;
}

SEC("perf_event")
int on_timer(void *context)
{
	struct cpu_row *row = this_row();
	if (!row)
		return 0;
	row->timer_runs++;
	struct task_struct *current = bpf_get_current_task_btf();
	notice(row, current);

	// The longest waiters are at the tail. Other CPUs may be changing the list, so the walk stops at
	// anything that is not on this queue.
	struct rq *queue = BPF_CORE_READ(current, se.cfs_rq, rq);
	__u64 clock = BPF_CORE_READ(queue, clock);
	struct list_head *node = BPF_CORE_READ(queue, cfs_tasks.prev);
	for (int i = 0; i < LONGEST_WALK && node != &queue->cfs_tasks; i++) {
		struct task_struct *task = (void *)node - bpf_core_field_offset(struct task_struct, se.group_node);
		if (BPF_CORE_READ(task, se.cfs_rq, rq) != queue)
			break;
		charge_queued((__u64)task, clock);
		node = BPF_CORE_READ(node, prev);
	}
	return 0;
}
