// Charges CPU time and run-queue wait to the nearest tracked cgroup of each thread.
//
// The scheduler counts both for every thread already, so nothing here runs at a context switch. The
// programs keep a table of the tracked threads, as they are born, moved and freed, and the reader runs
// a sweep over it that adds to each slot what its threads have done since the last.
#include "events.h"
#include "repeat.h"
#include "threads.h"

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

// A walk goes through the threads of one process after another. Those lists are safe under RCU, unlike
// a cgroup's own, and show every thread, unlike a task iterator in a PID namespace.
struct walk {
	struct task_struct *process;
	struct task_struct *until; // the process before which to stop, or none to stop after this one
	struct list_head *head, *node;
};

// Reports whether a process's first thread shows that none of the others is tracked, or was. They are
// all in its cgroup, unless it has ended or that is in a threaded subtree.
static __always_inline bool is_outside(struct task_struct *process)
{
	struct cgroup *cgroup = BPF_CORE_READ(process, cgroups, dfl_cgrp);
	return slot_of(cgroup, BPF_CORE_READ(cgroup, kn, id)) == UNTRACKED && !ever_refused &&
	       !bpf_map_lookup_elem(&places, &process) && !BPF_CORE_READ(process, exit_state) &&
	       BPF_CORE_READ(cgroup, dom_cgrp) == cgroup && !BPF_CORE_READ(cgroup, nr_threaded_children);
}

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
	struct task_struct *process = walk->process;
	bool skip = walk->until && node == walk->head && is_outside(process);
	walk->node = node = BPF_CORE_READ(node, next);
	if (!skip && node && node != walk->head) {
		follow(TASK_OF(node, thread_node));
		return true;
	}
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
