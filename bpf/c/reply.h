// A reply that leaves in several parts is timed to the last of them.
#pragma once

#include "shard.h"

// A gap between parts that is longer than this is a pause.
#define PAUSE MILLISECOND
// Headers, a body and trailers make two pauses. More, for long enough, make a stream of events.
#define STREAM_PAUSES 3

struct reply {
	__u64 latency; // so far
	__u64 last_part;
	__u64 paused;
	__u32 pauses;
	bool window_full; // after the last part
};

static __always_inline bool exceeds_window(const struct tcp_sock *tcp)
{
	return after(tcp->write_seq, tcp->snd_una + tcp->snd_wnd);
}

// waited_for_window reports whether the packet that is leaving was held back by the client.
static __always_inline bool waited_for_window(const struct tcp_sock *tcp)
{
	return BPF_CORE_READ_BITFIELD(tcp, chrono_type) == TCP_CHRONO_RWND_LIMITED;
}

// add_part charges the service with the time since the last part, unless the client caused the wait.
static __always_inline void add_part(struct reply *reply, __u64 now, bool held_by_client)
{
	__u64 gap = held_by_client ? 0 : elapsed(reply->last_part, now);
	reply->last_part = now;
	reply->latency += gap;
	if (gap > PAUSE) {
		reply->pauses++;
		reply->paused += gap;
	}
}

// is_stream reports whether a reply is a stream of events, which is timed no further. Any reply from a
// thread that is short of CPU can look so.
static __always_inline bool is_stream(struct shard *shard, const struct reply *reply, __u64 patience)
{
	if (reply->pauses < STREAM_PAUSES || reply->paused <= patience)
		return false;
	if (is_saturated())
		count_event(shard, doubtful, 1);
	return true;
}
