// The table of tracked threads, and how each is charged.
#pragma once

#include "slots.h"

#define THREADS 65536
#define AWAKE (~0ul)

enum { BPF_MAP_TYPE_STACK = 23 };

struct times {
	__u64 cpu_ns;
	__u64 wait_ns;
};

struct usage {
	struct times times;
	__u64 refused_in; // the last generation in which one of its threads found no room
};

struct thread {
	__u64 task; // its address, or zero while the entry is free
	__u64 asleep_after; // its pcount when it was last seen, if it was asleep then, or AWAKE
	struct times charged;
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

static bool ever_refused;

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
static __always_inline __u64 read_totals(struct task_struct *task, __u64 now, struct times *totals)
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
	struct times totals;
	__u64 task = thread->task;
	__u64 asleep_after = read_totals((struct task_struct *)task, now, &totals);
	struct usage *usage = bpf_map_lookup_elem(&usages, &thread->slot);
	// Another CPU may have freed the task meanwhile.
	if (!usage || !task || *(volatile __u64 *)&thread->task != task)
		return 0;
	thread->asleep_after = asleep_after;
	charge_up_to(totals.cpu_ns, &thread->charged.cpu_ns, &usage->times.cpu_ns);
	charge_up_to(totals.wait_ns, &thread->charged.wait_ns, &usage->times.wait_ns);
	return 0;
}

static __always_inline void admit(__u64 task, __u32 slot)
{
	__u32 place;
	if (bpf_map_pop_elem(&free_places, &place)) {
		struct usage *usage = bpf_map_lookup_elem(&usages, &slot);
		if (usage)
			usage->refused_in = generation;
		ever_refused = true;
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
