// Parsing of IP and TCP headers. Payload is looked at a few bytes at a time, and never passed on.
#pragma once

#include "net.h"

#define MAX_IPV6_EXTENSIONS 3

struct packet {
	__u64 now;
	__u32 seq; // of the first byte of payload
	__u32 end; // one past the last
	__u32 ack;
	__u32 payload_offset;
	__u16 client_port;
	__u16 server_port;
	__u8 protocol;
	__u8 flags;
	bool ipv6;
	bool inbound;
};

struct tcp_header {
	__be16 source;
	__be16 dest;
	__be32 seq;
	__be32 ack;
	__u8 words; // in the high four bits
	__u8 flags;
};

// parse_packet reports whether the packet is TCP or UDP.
static __always_inline bool parse_packet(struct __sk_buff *skb, struct packet *packet)
{
	__u8 *ip = (__u8 *)(long)skb->data, *limit = (__u8 *)(long)skb->data_end;
	if (ip + 20 > limit)
		return false;

	__u64 offset = (ip[0] & 0xf) * 4;
	__u8 protocol = ip[9];
	if (ip[0] >> 4 == 6) {
		packet->ipv6 = true;
		offset = 40;
		protocol = ip[6];
		for (int i = 0; i < MAX_IPV6_EXTENSIONS; i++) {
			if (protocol != IPPROTO_HOPOPTS && protocol != IPPROTO_ROUTING && protocol != IPPROTO_DSTOPTS)
				break;
			__u8 *extension = ip + offset;
			if (extension + 2 > limit)
				return false;
			protocol = extension[0];
			offset += (extension[1] + 1) * 8;
		}
	}
	packet->protocol = protocol;
	if (protocol != IPPROTO_TCP)
		return protocol == IPPROTO_UDP;

	struct tcp_header *tcp = (void *)(ip + offset);
	if ((__u8 *)(tcp + 1) > limit)
		return false;
	packet->payload_offset = offset + (tcp->words >> 4) * 4;
	if (packet->payload_offset > skb->len)
		return false;
	packet->flags = tcp->flags;
	packet->seq = bpf_ntohl(tcp->seq) + !!(tcp->flags & TCP_SYN);
	packet->end = packet->seq + skb->len - packet->payload_offset;
	packet->ack = bpf_ntohl(tcp->ack);
	packet->client_port = packet->inbound ? tcp->source : tcp->dest;
	packet->server_port = packet->inbound ? tcp->dest : tcp->source;
	return true;
}

static __always_inline __u32 payload_size(const struct packet *packet)
{
	return packet->end - packet->seq;
}

// peek copies the payload at a sequence number, and reports whether the packet holds all of it.
static __always_inline bool peek(struct __sk_buff *skb, const struct packet *packet, __u32 seq, void *to, __u32 size)
{
	__u32 skipped = seq - packet->seq;
	return skipped < payload_size(packet) && !bpf_skb_load_bytes(skb, packet->payload_offset + skipped, to, size);
}

static __always_inline __u64 first_bytes(struct __sk_buff *skb, const struct packet *packet)
{
	__u64 word = 0;
	return peek(skb, packet, packet->seq, &word, sizeof(word)) ? word : 0;
}

// PREFIX is up to eight characters as they compare with the first bytes of a payload.
#define PREFIX_BYTE(text, i) ((i) < sizeof(text) - 1 ? (__u64)(__u8)(text)[(i) % sizeof(text)] << 8 * (i) : 0)
#define PREFIX(text)                                                                                 \
	(PREFIX_BYTE(text, 0) | PREFIX_BYTE(text, 1) | PREFIX_BYTE(text, 2) | PREFIX_BYTE(text, 3) | \
	 PREFIX_BYTE(text, 4) | PREFIX_BYTE(text, 5) | PREFIX_BYTE(text, 6) | PREFIX_BYTE(text, 7))
#define starts_with(word, text) (((word) & ~0ULL >> (72 - 8 * sizeof(text))) == PREFIX(text))
