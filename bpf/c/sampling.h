// Much of the cost of timing a request is in passing its arrival time from one CPU to another. So
// in a very busy service, a connection rests between timed requests: the replies are still counted,
// each with the latency of the last one timed.
//
// A request that arrives during a rest is not seen in flight. So that a stall still shows, only a
// connection that carries a small part of the traffic rests, and there are then many of them.
#pragma once

#include "shard.h"

#define SAMPLING_PERIOD 8
// A connection's pace is judged over this many requests, so that it says nothing of any one of them.
#define PACE_REQUESTS 32

struct sampling {
	__u64 pace_start;
	__u32 read; // how far the server had read at its last reply
	__u8 pace_requests;
	__u8 left; // requests until the rest ends
	bool light; // the connection carries a small part of the traffic
};

// plan_rest follows a timed reply, and reports whether a rest begins.
static __always_inline bool plan_rest(struct sampling *sampling, const struct shard *shard, __u32 read, __u64 now)
{
	__u64 light_gap = shard->settings.light_gap;
	if (likely(!light_gap))
		return false;
	if (sampling->pace_requests >= PACE_REQUESTS || !sampling->pace_start) {
		sampling->light = sampling->pace_start && now - sampling->pace_start > sampling->pace_requests * light_gap;
		sampling->pace_start = now;
		sampling->pace_requests = 0;
	}
	// The length varies, so as not to fall into step with a pattern in the requests.
	sampling->left = sampling->light ? SAMPLING_PERIOD - 4 + (__u32)(now >> 6) % 7 : 0;
	sampling->pace_requests += 1 + sampling->left;
	sampling->read = read;
	return sampling->light;
}
