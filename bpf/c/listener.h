// What happens to a connection before it has a socket of its own. The listener sees its SYN, and
// also its first data when accept is deferred or the accept queue is full.
#pragma once

#include "connection.h"

struct opening_key {
	__u32 client_address[4];
	__u16 client_port;
	__u16 server_port;
	__u32 owner;
};

struct opening {
	__u64 refused_at; // the first SYN, if the accept queue was full
	__u64 syn_at; // the last
	__u64 data_at;
	__u32 seq; // of the first byte
	__u32 end;
	__u8 protocol;
	bool tracked;
};

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 1); // set by the loader
	__type(key, struct opening_key);
	__type(value, struct opening);
} openings SEC(".maps");

static __always_inline void fill_opening_key(struct __sk_buff *skb, const struct packet *packet, __u32 owner,
					     struct opening_key *key)
{
	*key = (struct opening_key){.client_port = packet->client_port, .server_port = packet->server_port, .owner = owner};
	if (packet->ipv6)
		bpf_skb_load_bytes(skb, packet->inbound ? 8 : 24, key->client_address, 16);
	else
		bpf_skb_load_bytes(skb, packet->inbound ? 12 : 16, key->client_address, 4);
}

__noinline int receive_on_listener(struct __sk_buff *skb, const struct packet *packet, struct shard *shard, bool full)
{
	if (!packet || !shard)
		return 0;
	struct opening_key key;
	fill_opening_key(skb, packet, shard->settings.id, &key);
	__u64 now = bpf_ktime_get_ns();
	bool syn = packet->flags & TCP_SYN;
	struct opening *opening = bpf_map_lookup_elem(&openings, &key);
	if (syn && (!opening || opening->seq != packet->seq)) {
		if (opening && opening->tracked)
			track(shard, opening->data_at, -1);
		struct opening fresh = {.refused_at = full ? now : 0, .seq = packet->seq, .end = packet->seq};
		bpf_map_update_elem(&openings, &key, &fresh, BPF_ANY);
		opening = bpf_map_lookup_elem(&openings, &key);
	}
	if (!opening)
		return 0;
	if (full)
		count_event(shard, overloaded, 1);
	if (syn)
		opening->syn_at = now;
	if (!payload_size(packet) || packet->seq != opening->end)
		return 0;
	opening->end = packet->end;
	if (opening->data_at)
		return 0;
	opening->data_at = now;
	opening->protocol = identify(skb, packet);
	// Only a packet that completes the handshake is sure to be followed by a socket, to release it.
	opening->tracked = !syn && !full;
	if (opening->tracked)
		track(shard, now, 1);
	return 0;
}

// adopt hands a new socket what its listener saw, and reports whether it saw anything.
static __always_inline bool adopt(struct __sk_buff *skb, struct socket_state *state, struct shard *shard,
				  const struct tcp_sock *tcp, const struct packet *packet)
{
	struct connection *connection = &state->connection;
	struct opening_key key;
	fill_opening_key(skb, packet, shard->settings.id, &key);
	struct opening *found = bpf_map_lookup_elem(&openings, &key);
	if (!found)
		return false;
	struct opening opening = *found;
	if (bpf_map_delete_elem(&openings, &key))
		return true;
	if (opening.refused_at) {
		connection->connect_wait = elapsed(opening.refused_at, opening.syn_at);
		connection->connected_at = opening.syn_at;
	}
	if (opening.tracked)
		track(shard, opening.data_at, -1);
	if (!opening.data_at)
		return true;
	connection->received = opening.end;
	set_protocol(skb, connection, opening.protocol, opening.end);
	if (opening.protocol != HTTP2)
		begin_request(state, shard, opening.seq, opening.end, backdate(connection, tcp, opening.data_at), true);
	return true;
}
