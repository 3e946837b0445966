// What arrives on a connection that the service accepted.
#pragma once

#include "connection.h"

// A wait to connect counts toward the first request if it was long, and the request came promptly.
#define LONG_CONNECT (10 * MILLISECOND)
#define PROMPTLY (50 * MILLISECOND)
// This many small messages with no reply between them are separate requests.
#define PIPELINE_DEPTH 3
#define SMALL_MESSAGE 1024
// Looking for a batch is slow, so few packets are tried, and not the first: many clients batch their login.
#define BATCH_PERIOD 4

// overlap takes data that came while earlier data is unanswered: more of one request, or another.
static __noinline void overlap(struct socket_state *state, struct shard *shard, const struct packet *packet, __u32 read,
			       bool tracked)
{
	struct connection *connection = &state->connection;
	struct queue *queue = &connection->queue;
	bool all_read = !after(packet->seq, read);
	if (oldest_is_superseded(queue, read))
		drop_requests(state, shard, false, read);
	if (connection->pipelined || (all_read && !connection->unfinished))
		count_event(shard, doubtful, 1);

	struct run paused = {};
	__u64 tracked_at = 0;
	bpf_spin_lock(&state->lock);
	struct run *newest = newest_run(queue);
	if (queue->length && !all_read && connection->unfinished) {
		newest->end = packet->end;
		tracked = false;
	} else {
		if (queue->length && all_read) {
			queue->resumed = true;
			queue->resumed_at = packet->seq;
			if (!connection->pipelined) {
				// The server was waiting for the client. If that was for long, it may be again.
				paused = *newest;
				newest->tracked = 0;
				tracked &= elapsed(newest->start, packet->now) <= shard->settings.target;
			}
		} else if (queue->length + newest->count > PIPELINE_DEPTH + queue->resumed &&
			   payload_size(packet) < SMALL_MESSAGE) {
			connection->pipelined = true;
		}
		tracked_at = push_request(queue, packet->seq, packet->end, packet->now, tracked, all_read);
	}
	bpf_spin_unlock(&state->lock);
	if (paused.tracked)
		track(shard, paused.start, -(__s64)paused.tracked);
	if (tracked)
		track(shard, tracked_at, 1);
}

// inspect looks at a connection's first packets, and reports whether this one holds a request.
static __noinline bool inspect(struct __sk_buff *skb, struct socket_state *state, struct shard *shard, struct packet *packet)
{
	struct connection *connection = &state->connection;
	if (connection->protocol == TLS_HANDSHAKE) {
		if (!skip_handshake(skb, packet, &connection->handshake))
			return false;
		connection->protocol = TLS;
		connection->may_be_tickets = true;
		connection->unfinished = false;
		if (!after(packet->end, connection->handshake.next_record))
			return false;
		packet->payload_offset += connection->handshake.next_record - packet->seq;
		packet->seq = connection->handshake.next_record;
		return true;
	}
	connection->requests_seen++;
	if (connection->protocol != OPAQUE)
		return true;
	if (asks_for_tls(skb, packet))
		return false;
	if (is_from_replica(skb, packet)) {
		abandon(state, shard);
		connection->role = IGNORED;
		return false;
	}
	__u8 protocol = identify(skb, packet);
	if (protocol == OPAQUE)
		return true;
	abandon(state, shard);
	connection->protocol = protocol;
	if (protocol == TLS_HANDSHAKE) {
		// The ClientHello is in flight like a request, though its answer is not counted as one.
		connection->requests_seen = 0;
		connection->handshake = (struct handshake){.next_record = packet->seq};
		connection->offered = offered_protocol(skb, packet);
		skip_handshake(skb, packet, &connection->handshake);
	} else if (protocol == HTTP2) {
		begin_http2(skb, packet, &connection->http2);
	}
	return true;
}

// backdate moves the start of a connection's first request to when the client began to wait.
static __always_inline __u64 backdate(struct connection *connection, const struct tcp_sock *tcp, __u64 now)
{
	__u64 wait = connection->connect_wait, round_trip = (tcp->srtt_us >> 3) * MICROSECOND;
	connection->connect_wait = 0;
	return wait > LONG_CONNECT && elapsed(connection->connected_at, now) < PROMPTLY + 2 * round_trip ? now - wait : now;
}

static __always_inline void receive_data(struct __sk_buff *skb, struct socket_state *state, struct shard *shard,
					 const struct tcp_sock *tcp, struct packet *packet)
{
	struct connection *connection = &state->connection;
	// Neither a retransmission nor a packet beyond a gap gives the server anything new to read.
	if (unlikely(packet->seq != connection->received) &&
	    (!after(packet->end, connection->received) ||
	     (after(packet->seq, connection->received) && packet->seq != tcp->rcv_nxt)))
		return;
	connection->received = packet->end;
	packet->now = bpf_ktime_get_ns();

	if (unlikely(connection->requests_seen < PACKETS_TO_IDENTIFY) && !inspect(skb, state, shard, packet))
		return;
	if (connection->protocol == HTTP2) {
		follow_frames(skb, packet, shard, &connection->http2, false);
		return;
	}
	if (unlikely(connection->batch_looks) && --connection->batch_looks % BATCH_PERIOD == 0 &&
	    connection->protocol <= HTTP1 && holds_batch(skb, packet)) {
		// Looking goes on for as long as batches keep coming.
		count_event(shard, doubtful, 1);
		connection->batch_looks = PACKETS_TO_IDENTIFY - BATCH_PERIOD + 1;
	}
	bool tracked = !connection->polling;
	if (connection->protocol == TLS) {
		if (is_tls12_alert(skb, packet))
			return;
		connection->client_closing = payload_size(packet) == TLS13_ALERT;
		if (is_control(connection, packet)) {
			connection->sent_control = true;
			if (is_among(payload_size(packet) - connection->handshake.overhead, WINDOW_UPDATE_SIZES))
				connection->reply.last_part = packet->now; // the client was still reading
			return;
		}
		// With no handshake to go by, what may need no reply is at least kept out of flight.
		tracked &= !(connection->sent_more_than_control && may_be_control(packet));
		connection->sent_more_than_control |= !may_be_control(packet);
	}
	if (likely(!connection->queue.length)) {
		__u64 start = unlikely(connection->connect_wait) ? backdate(connection, tcp, packet->now) : packet->now;
		begin_request(state, shard, packet->seq, packet->end, start, tracked);
	} else {
		overlap(state, shard, packet, tcp->copied_seq, tracked);
	}
	connection->unfinished = !(packet->flags & TCP_PSH);
}

// receive_fin treats the end of the client's data as the last piece of an upload: the client may have
// given up on a request that it never completed, or may still be listening for the reply.
static __always_inline void receive_fin(struct socket_state *state, struct shard *shard, const struct tcp_sock *tcp)
{
	struct connection *connection = &state->connection;
	connection->client_closing = true;
	if (connection->protocol == HTTP2)
		close_streams(shard, &connection->http2);
	if (!connection->queue.length || connection->pipelined || after(connection->received, tcp->copied_seq))
		return;
	drop_requests(state, shard, true, 0);
	begin_request(state, shard, connection->received - 1, connection->received, bpf_ktime_get_ns(), false);
}
