// The usual case, kept short: a request in one packet on a connection with nothing else unanswered,
// and the first packet of its reply. Where returns are hardened against speculation a helper call
// costs more than all the arithmetic, so this takes no lock and does not ask which attachment is
// running. Anything else falls through to the general code, which gives the same results.
#pragma once

#include "send.h"

// The loader changes this at each attachment, which may take sockets from their owner.
volatile __u32 generation;

static __always_inline bool is_current(const struct socket_state *state, const struct packet *packet)
{
	return use_shortcut && state->generation == generation && state->connection.role == SERVER &&
	       (packet->flags & ~(TCP_ECN_FLAGS | TCP_PSH)) == TCP_ACK;
}

static __always_inline bool is_plain(const struct connection *connection, const struct packet *packet)
{
	if (connection->protocol == TLS)
		return !connection->client_closing && is_tls_message(packet);
	return connection->protocol <= HTTP1;
}

static __always_inline bool receive_by_shortcut(struct socket_state *state, const struct packet *packet)
{
	struct connection *connection = &state->connection;
	if (!is_current(state, packet))
		return false;
	struct shard *shard = find_shard(state->owner);
	if (!shard)
		return false;
	if (!is_plain(connection, packet) || !(packet->flags & TCP_PSH) || packet->seq != connection->received ||
	    connection->sole_start || connection->queue.length || connection->requests_seen < PACKETS_TO_IDENTIFY ||
	    connection->polling || connection->batch_looks)
		return false;
	__u64 now = bpf_ktime_get_ns();
	// The atomic add comes first, or it would wait for the stores to a line that another CPU holds.
	track(shard, now, 1);
	connection->sole_seq = packet->seq;
	connection->received = packet->end;
	connection->unfinished = false;
	barrier();
	connection->sole_start = now;
	return true;
}

static __always_inline bool send_by_shortcut(struct socket_state *state, struct bpf_sock *sk, struct packet *packet)
{
	struct connection *connection = &state->connection;
	if (!is_current(state, packet) || !connection->sole_start)
		return false;
	struct shard *shard = find_shard(state->owner);
	struct tcp_sock *tcp = bpf_skc_to_tcp_sock(sk);
	if (!shard || !tcp || packet->seq != tcp->snd_nxt)
		return false;
	if (!is_plain(connection, packet) || connection->replies_seen < PACKETS_TO_IDENTIFY ||
	    tcp->copied_seq != connection->received || waited_for_window(tcp))
		return false;
	__u64 start = __sync_lock_test_and_set(&connection->sole_start, 0);
	if (!start)
		return false;
	track(shard, start, -1);
	packet->now = tcp->tcp_clock_cache;
	begin_reply(connection, shard, tcp, packet, elapsed(start, packet->now));
	return true;
}

// leave_shortcut moves the sole request into the queue, unless the other direction takes it first.
static __always_inline void leave_shortcut(struct socket_state *state)
{
	struct connection *connection = &state->connection;
	if (!use_shortcut || !connection->sole_start)
		return;
	bpf_spin_lock(&state->lock);
	__u64 start = __sync_lock_test_and_set(&connection->sole_start, 0);
	if (start && connection->queue.length < RUNS)
		push_run(&connection->queue, connection->sole_seq, connection->received, start, 1);
	bpf_spin_unlock(&state->lock);
}
