// Charges CPU time and run-queue wait to the nearest tracked cgroup of each thread.
//
// The scheduler counts both for every thread already, so nothing here runs at a context switch. The
// programs keep a table of the tracked threads, as they are born, moved and freed, and the reader runs
// a sweep over it that adds to each slot what its threads have done since the last.
#include "events.h"
#include "slots.h"

#define THREADS 65536
#define AWAKE (~0ul)

enum { BPF_MAP_TYPE_STACK = 23 };

struct usage {
	__u64 cpu_ns;
	__u64 wait_ns;
};

struct thread {
	__u64 task; // its address, or zero while the entry is free
	__u64 asleep_after; // its pcount when it was last seen, if it was asleep then, or AWAKE
	struct usage charged;
	__u32 slot;
	bool ever_used;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, SLOTS);
	__type(key, __u32);
	__type(value, struct usage);
} usages SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, THREADS);
	__type(key, __u32);
	__type(value, struct thread);
} threads SEC(".maps");

// From a task's address to its place in threads.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, THREADS);
	__type(key, __u64);
	__type(value, __u32);
} places SEC(".maps");

// Places that have never been used lie at the bottom, in order, so a sweep can end at the first.
struct {
	__uint(type, BPF_MAP_TYPE_STACK);
	__uint(max_entries, THREADS);
	__type(value, __u32);
} free_places SEC(".maps");

// How many times a thread found no room.
__u64 refused;

// Defines name, which calls step until that returns false, up to a million times. Linux 5.15 has no
// bpf_loop, but its verifier checks a global function only once.
#define REPEAT_100(name, step, cursor_type)            \
	__noinline int name(cursor_type *cursor)       \
	{                                              \
		if (!cursor)                           \
			return false;                  \
		_Pragma("nounroll")                    \
		for (int i = 0; i < 100; i++)          \
			if (!step(cursor))             \
				return false;          \
		return true;                           \
	}
#define REPEAT(name, step, cursor_type)                   \
	REPEAT_100(name##_100, step, cursor_type)         \
	REPEAT_100(name##_10000, name##_100, cursor_type) \
	REPEAT_100(name, name##_10000, cursor_type)

// The clock of this CPU's run queue is as fresh as the current thread's wake-up, or the last tick.
static __always_inline __u64 scheduler_clock(void)
{
	return bpf_get_current_task_btf()->se.cfs_rq->rq->clock;
}

// Returns how long a thread has run since the scheduler last added to its total, which on a CPU without
// a tick can be a second ago. No lock is held, so the order of the reads makes any error an undercount.
static __always_inline __u64 running_for(struct task_struct *task, __u64 now)
{
	struct cfs_rq *queue = BPF_CORE_READ(task, se.cfs_rq);
	struct rq *rq = BPF_CORE_READ(queue, rq);
	__u64 task_clock = BPF_CORE_READ(rq, clock_task);
	__u64 lost = BPF_CORE_READ(rq, clock) - task_clock;
	__u64 start = BPF_CORE_READ(task, se.exec_start);
	__s64 ran = now - lost - start;
	return start && ran > 0 && BPF_CORE_READ(task, se.cfs_rq) == queue ? ran : 0;
}

// Reads a thread's totals, with the stint or wait that it is in, and returns its asleep_after.
static __always_inline __u64 read_totals(struct task_struct *task, __u64 now, struct usage *totals)
{
	__u64 stints = BPF_CORE_READ(task, sched_info.pcount);
	// A thread that has gone to sleep can linger on its queue.
	bool runnable = !BPF_CORE_READ(task, __state);
	bool running = BPF_CORE_READ_BITFIELD_PROBED(task, on_cpu);
	totals->cpu_ns = BPF_CORE_READ(task, se.sum_exec_runtime);
	totals->wait_ns = BPF_CORE_READ(task, sched_info.run_delay);
	if (running) {
		totals->cpu_ns += running_for(task, now);
	} else if (runnable) {
		__u64 queued = BPF_CORE_READ(task, sched_info.last_queued);
		if (queued && queued < now)
			totals->wait_ns += now - queued;
	}
	return running || runnable ? AWAKE : stints;
}

// A total can step back, as when time is stolen from a stint that was read ahead.
static __always_inline void charge_up_to(__u64 total, __u64 *charged, __u64 *sum)
{
	__s64 more = total - *(volatile __u64 *)charged;
	if (more > 0) {
		*charged = total;
		__sync_fetch_and_add(sum, more);
	}
}

__noinline int charge(__u32 place, __u64 now)
{
	struct thread *thread = bpf_map_lookup_elem(&threads, &place);
	if (!thread)
		return 0;
	struct usage totals;
	__u64 task = thread->task;
	__u64 asleep_after = read_totals((struct task_struct *)task, now, &totals);
	struct usage *usage = bpf_map_lookup_elem(&usages, &thread->slot);
	// Another CPU may have freed the task meanwhile.
	if (!usage || !task || *(volatile __u64 *)&thread->task != task)
		return 0;
	thread->asleep_after = asleep_after;
	charge_up_to(totals.cpu_ns, &thread->charged.cpu_ns, &usage->cpu_ns);
	charge_up_to(totals.wait_ns, &thread->charged.wait_ns, &usage->wait_ns);
	return 0;
}

// Most threads are asleep, and this takes one read from each.
static __always_inline bool has_stirred(struct thread *thread)
{
	__u64 copy[16];
	struct sched_info *info = (struct sched_info *)copy;
	bpf_probe_read_kernel(copy, bpf_core_field_offset(struct sched_info, last_queued) + sizeof(__u64),
			      &((struct task_struct *)thread->task)->sched_info);
	return info->pcount != thread->asleep_after || info->last_queued;
}

struct sweep {
	__u64 now;
	__u32 place;
};

static __always_inline bool sweep_one(struct sweep *sweep)
{
	__u32 place = sweep->place++;
	struct thread *thread = bpf_map_lookup_elem(&threads, &place);
	if (!thread || !thread->ever_used)
		return false;
	if (thread->task && has_stirred(thread))
		charge(place, sweep->now);
	return true;
}
REPEAT(sweep_all, sweep_one, struct sweep)

SEC("raw_tp")
int sweep(void *context)
{
	struct sweep sweep = {.now = scheduler_clock()};
	sweep_all(&sweep);
	return 0;
}

static __always_inline void admit(__u64 task, __u32 slot)
{
	__u32 place;
	if (bpf_map_pop_elem(&free_places, &place)) {
		__sync_fetch_and_add(&refused, 1);
		return;
	}
	struct thread *thread = bpf_map_lookup_elem(&threads, &place);
	if (!thread)
		return;
	thread->ever_used = true;
	// Two CPUs can meet the same thread at once.
	if (bpf_map_update_elem(&places, &task, &place, BPF_NOEXIST)) {
		bpf_map_push_elem(&free_places, &place, BPF_ANY);
		return;
	}
	read_totals((struct task_struct *)task, scheduler_clock(), &thread->charged);
	thread->asleep_after = AWAKE;
	thread->slot = slot;
	barrier();
	thread->task = task;
}

// Charges a thread's old slot with what is left, and gives it a new one.
__noinline int assign(__u64 task, __u32 slot)
{
	__u32 *found = bpf_map_lookup_elem(&places, &task);
	if (!found) {
		if (slot != UNTRACKED)
			admit(task, slot);
		return 0;
	}
	__u32 place = *found;
	struct thread *thread = bpf_map_lookup_elem(&threads, &place);
	if (!thread || thread->slot == slot)
		return 0;
	charge(place, scheduler_clock());
	if (slot != UNTRACKED) {
		thread->slot = slot;
	} else if (!bpf_map_delete_elem(&places, &task)) {
		thread->task = 0;
		bpf_map_push_elem(&free_places, &place, BPF_ANY);
	}
	return 0;
}

static __always_inline void follow(struct task_struct *task)
{
	struct cgroup *cgroup = BPF_CORE_READ(task, cgroups, dfl_cgrp);
	__u32 slot = slot_of(cgroup, BPF_CORE_READ(cgroup, kn, id));
	// The idle task is in the root cgroup.
	if (slot == UNTRACKED || BPF_CORE_READ(task, pid))
		assign((__u64)task, slot);
}

// A walk goes through the threads of one process after another. Those lists are safe under RCU, unlike
// a cgroup's own, and show every thread, unlike a task iterator in a PID namespace.
struct walk {
	struct task_struct *process;
	struct task_struct *until; // the process before which to stop, or none to stop after this one
	struct list_head *head, *node;
};

static __always_inline void enter(struct walk *walk, struct task_struct *process)
{
	walk->process = process;
	walk->head = (void *)BPF_CORE_READ(process, signal) + bpf_core_field_offset(struct signal_struct, thread_head);
	walk->node = walk->head;
}

#define TASK_OF(node, field) ((struct task_struct *)((void *)(node) - bpf_core_field_offset(struct task_struct, field)))

__noinline int walk_on(struct walk *walk)
{
	if (!walk)
		return false;
	struct list_head *node = walk->node;
	walk->node = node = BPF_CORE_READ(node, next);
	if (node && node != walk->head) {
		follow(TASK_OF(node, thread_node));
		return true;
	}
	struct task_struct *process = walk->process;
	process = TASK_OF(BPF_CORE_READ(process, tasks.next), tasks);
	enter(walk, process);
	return walk->until && process != walk->until;
}
REPEAT(walk_all, walk_on, struct walk)

// The loader runs this after a change to what is tracked.
SEC("raw_tp")
int survey(void *context)
{
	struct task_struct *current = (struct task_struct *)bpf_get_current_task();
	struct walk walk = {.until = BPF_CORE_READ(current, group_leader)};
	enter(&walk, walk.until);
	walk_all(&walk);
	return 0;
}

// Unlike sched_process_fork, this also sees io_uring's workers.
SEC("raw_tp/task_newtask")
int on_birth(__u64 *arguments)
{
	follow((struct task_struct *)arguments[0]);
	return 0;
}

SEC("raw_tp/cgroup_attach_task")
int on_move(__u64 *arguments)
{
	struct task_struct *task = (struct task_struct *)arguments[2];
	bool whole_process = arguments[3];
	struct walk walk = {};
	if (whole_process) {
		enter(&walk, task);
		walk_all(&walk);
	} else {
		follow(task);
	}
	return 0;
}

// A thread goes on using the CPU after sched_process_exit. Here it is done, and its memory is still good.
SEC("raw_tp/sched_process_free")
int on_free(__u64 *arguments)
{
	assign(arguments[0], UNTRACKED);
	return 0;
}

static __always_inline bool stock_one(__u32 *left)
{
	__u32 place = --*left;
	return !bpf_map_push_elem(&free_places, &place, BPF_ANY) && place;
}
REPEAT(stock_all, stock_one, __u32)

// The loader runs this first, which saves it a system call for each place.
SEC("raw_tp")
int stock(__u64 *arguments)
{
	__u32 places = arguments[0];
	stock_all(&places);
	return 0;
}
