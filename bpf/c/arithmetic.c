// For tests only: runs the arithmetic of the socket programs on chosen values.
#include "shard.h"

struct operation {
	__u64 time; // a latency to record, or when requests to track arrived
	__s32 recorded;
	__s32 tracked;
};

SEC("tc")
int apply(struct __sk_buff *skb)
{
	struct operation operation;
	struct shard *shard = find_shard(0);
	if (!shard || bpf_skb_load_bytes(skb, 0, &operation, sizeof(operation)))
		return 1;
	if (operation.recorded)
		record(shard, operation.time, operation.recorded);
	if (operation.tracked)
		track(shard, operation.time, operation.tracked);
	return 0;
}
