// Requests and replies on a connection that the service accepted.
#pragma once

#include "protocol.h"
#include "queue.h"
#include "sampling.h"

// A connection older than the probe may be met in mid-message, so a few packets get a look.
#define PACKETS_TO_IDENTIFY 8
// A wait to connect counts toward the first request if it was long, and the request came promptly.
#define LONG_CONNECT (10 * MILLISECOND)
#define PROMPTLY (50 * MILLISECOND)
// Where the server may also speak unasked, a reply is over after this much silence, or once it has
// been trickling for this long.
#define SILENCE (100 * MILLISECOND)
#define STREAM_PATIENCE (250 * MILLISECOND)
// This many small messages with no reply between them are separate requests.
#define PIPELINE_DEPTH 3
#define SMALL_MESSAGE 1024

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
	bool overlapping; // more has come from the client before a reply
	bool client_closing; // it has sent a FIN, or what may be a TLS alert
	bool resting;
	bool rested; // so the next request stands for SAMPLING_PERIOD of them
	__u8 sole_weight;
	struct queue queue;

	bool pipelined;
	bool pushes; // the server has spoken unasked
	__u64 connect_wait;
	__u64 connected_at;
	union {
		struct handshake handshake;
		struct http2 http2;
		struct {
			struct sock *sock;
			__u32 drops;
		} datagrams;
	};

	__u8 replies_seen; // up to PACKETS_TO_IDENTIFY
	bool replying; // reply has been recorded, and may yet grow
	bool may_be_tickets;
	bool may_be_alert;
	struct reply reply;
	struct sampling sampling;
};

struct socket_state {
	struct bpf_spin_lock lock;
	__u32 owner; // id of the attachment that measures the socket
	__u32 owner_depth;
	__u32 generation; // in which the owner was last confirmed
	struct connection connection;
};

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

// weigh returns how many requests in flight the one that is arriving stands for.
static __always_inline __u8 weigh(const struct connection *connection, const struct shard *shard)
{
	return connection->rested && shard->settings.light_gap ? SAMPLING_PERIOD : 1;
}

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
		count_event(shard, overlapped, 1);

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
	connection->overlapping = true;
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
	__u8 protocol = identify(skb, packet);
	if (protocol == OPAQUE)
		return true;
	abandon(state, shard);
	connection->protocol = protocol;
	if (protocol == TLS_HANDSHAKE) {
		// The ClientHello is in flight like a request, though its answer is not counted as one.
		connection->requests_seen = 0;
		connection->handshake = (struct handshake){.next_record = packet->seq};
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
	bool tracked = true;
	if (connection->protocol == TLS) {
		if (is_tls12_alert(skb, packet))
			return;
		connection->client_closing = payload_size(packet) == TLS13_ALERT;
		tracked = !(connection->overlapping && is_control_sized(packet));
	}
	if (likely(!connection->queue.length)) {
		__u64 start = unlikely(connection->connect_wait) ? backdate(connection, tcp, packet->now) : packet->now;
		begin_request(state, shard, packet->seq, packet->end, start, tracked ? weigh(connection, shard) : 0);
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

// window_is_shut reports whether a backlog has left the client no room to send.
static __always_inline bool window_is_shut(const struct tcp_sock *tcp)
{
	return tcp->rcv_wnd < tcp->advmss && (__s32)(tcp->rcv_nxt - tcp->copied_seq) > (__s32)tcp->rcv_wnd;
}

static __always_inline void begin_reply(struct connection *connection, struct shard *shard, const struct tcp_sock *tcp,
					__u64 latency)
{
	__u64 now = tcp->tcp_clock_cache;
	finish(shard, now, latency, 1);
	connection->reply = (struct reply){.latency = latency, .last_part = now, .window_full = exceeds_window(tcp)};
	connection->replying = true;
	connection->may_be_alert = false;
	connection->rested = false;
	connection->resting = use_shortcut && !connection->pipelined && !connection->queue.length &&
			      plan_rest(&connection->sampling, shard, tcp->copied_seq, now);
}

// send_at_rest counts a reply to a request that was not timed, and reports whether this is one.
static __always_inline bool send_at_rest(struct connection *connection, struct shard *shard, const struct tcp_sock *tcp,
					 const struct packet *packet)
{
	struct sampling *sampling = &connection->sampling;
	if (tcp->copied_seq == sampling->read || (connection->protocol == TLS && payload_size(packet) == TLS13_ALERT))
		return false;
	sampling->read = tcp->copied_seq;
	connection->replying = false;
	finish(shard, tcp->tcp_clock_cache, connection->reply.latency, 1);
	count_event(shard, untimed, 1);
	if (!--sampling->left) {
		connection->received = tcp->rcv_nxt;
		connection->rested = true;
		connection->resting = false;
	}
	return true;
}

// continue_reply takes data that answers nothing new: more of the last reply, or a push.
static __noinline void continue_reply(struct __sk_buff *skb, struct connection *connection, struct shard *shard,
				      const struct tcp_sock *tcp, const struct packet *packet)
{
	struct reply *reply = &connection->reply;
	bool held_by_client = reply->window_full || waited_for_window(tcp);
	__u64 before = reply->latency, gap = held_by_client ? 0 : elapsed(reply->last_part, packet->now);
	bool http = connection->protocol == HTTP1;
	if (connection->protocol == TLS && payload_size(packet) == TLS13_ALERT)
		return;
	if (gap > PAUSE && !http && !connection->may_be_tickets &&
	    (connection->pushes || gap > SILENCE + before || is_notification(first_bytes(skb, packet)))) {
		connection->pushes = true;
		connection->replying = false;
		return;
	}
	add_part(reply, packet->now, held_by_client);
	reply->window_full = exceeds_window(tcp);
	if (gap > PAUSE)
		connection->may_be_tickets = false;
	if (is_stream(reply, http ? HTTP_STREAM_PATIENCE : STREAM_PATIENCE)) {
		connection->pushes = true;
		connection->replying = false;
		return;
	}
	record(shard, before, -1);
	if (is_late(shard, before))
		record(shard, reply->latency, 1);
	else
		finish(shard, packet->now, reply->latency, 1);
}

// answer_rest takes what else a reply answers besides the oldest request. Unless the client
// pipelines, those were pieces of that same request.
static __noinline void answer_rest(struct socket_state *state, struct shard *shard, struct run *run, __u32 read, __u64 now)
{
	struct connection *connection = &state->connection;
	if (connection->pipelined && run->count > 1)
		finish_run(shard, run, now);
	for (int i = 1; i < RUNS; i++) {
		bpf_spin_lock(&state->lock);
		bool taken = take_read(&connection->queue, read, run);
		bpf_spin_unlock(&state->lock);
		if (!taken)
			break;
		track(shard, run->start, -(__s64)run->tracked);
		if (connection->pipelined) {
			finish(shard, now, elapsed(run->start + ((__u64)run->first << SPREAD_SHIFT), now), 1);
			finish_run(shard, run, now);
		}
	}
}

// inspect_reply recognises HTTP/1, whose server never speaks unasked until it switches protocols.
static __always_inline void inspect_reply(struct __sk_buff *skb, struct connection *connection, const struct packet *packet)
{
	if (connection->replies_seen++)
		connection->may_be_tickets = false;
	__u64 words[2];
	if (connection->protocol == TLS || !peek(skb, packet, packet->seq, words, sizeof(words)) ||
	    !starts_with(words[0], "HTTP/1."))
		return;
	connection->protocol = HTTP1;
	if (starts_with(words[1], " 101") && !connection->queue.length)
		connection->role = IGNORED;
}

static __always_inline void send_data(struct __sk_buff *skb, struct socket_state *state, struct shard *shard,
				      const struct tcp_sock *tcp, struct packet *packet)
{
	struct connection *connection = &state->connection;
	struct queue *queue = &connection->queue;
	if (unlikely(!after(packet->end, tcp->snd_nxt)))
		return; // a retransmission
	// TCP has just read the clock for this transmission.
	__u64 now = packet->now = tcp->tcp_clock_cache;
	if ((connection->pipelined || connection->protocol == HTTP2) && window_is_shut(tcp))
		count_event(shard, overloaded, 1);
	if (connection->protocol == HTTP2) {
		follow_frames(skb, packet, shard, &connection->http2, waited_for_window(tcp));
		return;
	}
	if (connection->protocol == TLS && is_tls12_alert(skb, packet))
		return;
	if (connection->resting && send_at_rest(connection, shard, tcp, packet))
		return;
	if (!queue->length) {
		if (connection->replying)
			continue_reply(skb, connection, shard, tcp, packet);
		return;
	}

	__u32 read = tcp->copied_seq;
	if (unlikely(oldest_is_superseded(queue, read)))
		drop_requests(state, shard, false, read);
	struct run run = {};
	bpf_spin_lock(&state->lock);
	bool answers = take_read(queue, read, &run);
	bool more = queue->length, unread = more && after(newest_run(queue)->end, read);
	bpf_spin_unlock(&state->lock);
	if (!answers)
		return;
	if (run.tracked)
		track(shard, run.start, -(__s64)run.tracked);

	__u64 latency = elapsed(run.start + ((__u64)run.first << SPREAD_SHIFT), now);
	if (unlikely(connection->protocol == TLS_HANDSHAKE)) {
		connection->connect_wait = latency;
		connection->connected_at = now;
		return;
	}
	if (unlikely(waited_for_window(tcp))) {
		// There is no telling for how long the reply had been ready.
		count_event(shard, unrecorded, run.count);
		connection->replying = false;
		return;
	}
	begin_reply(connection, shard, tcp, latency);
	if (connection->protocol == TLS)
		connection->may_be_alert = connection->client_closing && payload_size(packet) == TLS13_ALERT;
	if (unlikely(connection->replies_seen < PACKETS_TO_IDENTIFY))
		inspect_reply(skb, connection, packet);
	if (unlikely(unread) && !connection->client_closing)
		connection->pipelined = true;
	if (unlikely(more || run.count > 1))
		answer_rest(state, shard, &run, read, now);
}
