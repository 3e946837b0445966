// The state of a socket, and what both of its directions do to it.
#pragma once

#include "batch.h"
#include "protocol.h"
#include "queue.h"
#include "sampling.h"

// A connection may be met in mid-message, or show what it is only after logging in.
#define PACKETS_TO_IDENTIFY 16

// False where the kernel has no atomic exchange, which is arm64 before Linux 5.18.
const volatile bool use_shortcut;

enum role { IGNORED, LISTENER, SERVER, DATAGRAMS };

// The fields that both directions write come first, to share one cache line.
struct connection {
	__u64 sole_start; // when the request that took the shortcut arrived, or 0
	__u32 sole_seq;
	__u32 received; // sequence number after the last byte from the client
	__u8 role;
	__u8 protocol;
	__u8 requests_seen; // up to PACKETS_TO_IDENTIFY
	bool unfinished; // the client's last packet was not the end of a write
	bool client_closing; // it has sent a FIN, or what may be a TLS alert
	bool resting;
	bool polling; // its last request was above the ceiling, so the next is not shown in flight
	__u8 batch_looks; // packets until it is no longer searched for batches
	struct queue queue;

	bool pipelined;
	__u8 offered; // the protocol, in its TLS handshake
	bool sent_control; // so what is within TLS is HTTP/2
	bool sent_more_than_control;
	bool pushes; // the server has spoken unasked
	__u64 connect_wait;
	__u64 connected_at;

	__u8 replies_seen; // up to PACKETS_TO_IDENTIFY
	__u8 replies; // wraps
	bool replying; // reply has been recorded, and may yet grow
	bool may_be_tickets;
	bool may_be_alert;
	union {
		struct {
			struct reply reply;
			struct sampling sampling;
			__u32 reply_seq;
			struct handshake handshake;
		};
		struct http2 http2;
		struct {
			struct sock *sock;
			__u32 drops;
		} datagrams;
	};
};

struct socket_state {
	struct bpf_spin_lock lock;
	__u32 owner; // id of the attachment that measures the socket
	__u32 owner_depth;
	__u32 generation; // in which the owner was last confirmed
	struct connection connection;
};

// The kernel adds up to 80 bytes, and rounds up to a power of two.
_Static_assert(sizeof(struct socket_state) <= 512 - 80, "each socket would take a kilobyte");

// drop_requests removes requests without timing them: all, or those that were superseded.
static __noinline void drop_requests(struct socket_state *state, struct shard *shard, bool all, __u32 read)
{
	struct queue *queue = &state->connection.queue;
	for (int i = 0; i < RUNS; i++) {
		struct run run = {};
		bpf_spin_lock(&state->lock);
		if (all ? queue->length : oldest_is_superseded(queue, read))
			pop_run(queue, &run);
		bpf_spin_unlock(&state->lock);
		if (!run.count)
			break;
		if (run.tracked)
			track(shard, run.start, -(__s64)run.tracked);
	}
}

static __always_inline void abandon(struct socket_state *state, struct shard *shard)
{
	struct connection *connection = &state->connection;
	if (connection->protocol == HTTP2)
		close_streams(shard, &connection->http2);
	if (connection->queue.length)
		drop_requests(state, shard, true, 0);
	if (connection->may_be_alert)
		record(shard, connection->reply.latency, -1);
	connection->may_be_alert = connection->replying = false;
}

static __always_inline void begin_request(struct socket_state *state, struct shard *shard, __u32 seq, __u32 end,
					  __u64 start, __u32 tracked)
{
	struct queue *queue = &state->connection.queue;
	bpf_spin_lock(&state->lock);
	__u64 tracked_at = push_request(queue, seq, end, start, tracked, true);
	bpf_spin_unlock(&state->lock);
	if (tracked)
		track(shard, tracked_at, tracked);
}

// continues_timed_reply reports whether a packet of a resting connection leaves before any new request.
static __always_inline bool continues_timed_reply(const struct packet *packet)
{
	struct rest *rest = find_rest(packet);
	return rest && !(packet->flags & (TCP_FIN | TCP_RST)) && packet->ack == rest->replies.ack &&
	       rest->requests.count == rest->requests.first;
}

// end_rest goes back to timing. A request that is still unanswered stays in flight, and is timed from now.
static __noinline void end_rest(struct socket_state *state, const struct packet *packet)
{
	struct connection *connection = &state->connection;
	struct rest *rest = find_rest(packet);
	__u64 began = connection->sampling.rest_began;
	if (!use_shortcut || !rest)
		return;
	connection->resting = false;
	connection->replying = false;
	if (!__sync_bool_compare_and_swap(&rest->began, began, began + 1))
		return;
	rest->requests.ports = rest->replies.ports = 0;
	// Whatever cuts rests short would be timed more often than its share.
	if (rest->requests.count - rest->requests.first != rest->requests.length)
		connection->sampling.light = false;
	__u32 answered = rest->replies.ack;
	connection->received = rest->requests.next;
	bool unanswered = release(rest);
	__sync_lock_test_and_set(&rest->began, 0);
	struct shard *shard = find_shard(state->owner);
	if (unanswered && shard)
		begin_request(state, shard, answered, connection->received, bpf_ktime_get_ns(), true);
}

// is_control reports whether a TLS packet holds only HTTP/2 frames that are no request or reply.
static __always_inline bool is_control(const struct connection *connection, const struct packet *packet)
{
	if (connection->offered != HTTP2)
		return false;
	__u32 size = payload_size(packet) - connection->handshake.overhead;
	return is_among(size, CONTROL_SIZES) || (packet->inbound && !connection->sent_more_than_control && is_opening(size));
}
