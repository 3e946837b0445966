// Which slot a thread is charged to: that of its nearest tracked cgroup.
#pragma once

#include "kernel.h"
#include "scheduler.h"

#define SLOT_BITS 9
#define SLOTS (1 << SLOT_BITS)
#define UNTRACKED 0

#define CACHED_CGROUPS 4096
#define DEEPEST_CGROUP 32

// From cgroup id to slot.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, SLOTS);
	__type(key, __u64);
	__type(value, __u32);
} tracked SEC(".maps");

// The loader changes this after each change to tracked, which empties the cache.
volatile __u32 generation;

// Each entry holds a cgroup's id, the generation and the slot.
static __u64 cached_slots[CACHED_CGROUPS];

static __always_inline __u32 find_slot(struct cgroup *cgroup)
{
	for (int depth = 0; depth < DEEPEST_CGROUP && cgroup; depth++) {
		__u64 id = BPF_CORE_READ(cgroup, kn, id);
		__u32 *slot = bpf_map_lookup_elem(&tracked, &id);
		if (slot)
			return *slot;
		cgroup = BPF_CORE_READ(cgroup, self.parent, cgroup);
	}
	return UNTRACKED;
}

static __always_inline __u32 slot_of(struct cgroup *cgroup, __u64 id)
{
	__u64 *cached = &cached_slots[id % CACHED_CGROUPS];
	__u64 tag = id << 32 | (__u32)(generation << SLOT_BITS);
	__u64 slot = *(volatile __u64 *)cached ^ tag;
	if (unlikely(slot >= SLOTS)) {
		slot = find_slot(cgroup);
		*cached = tag | slot;
	}
	return slot;
}
