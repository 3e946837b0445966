// The little that is read of a payload: enough to tell requests from what only looks like them.
#pragma once

#include "http2.h"

enum protocol {
	OPAQUE, // any exchange of requests and replies
	HTTP1,
	HTTP2,
	TLS_HANDSHAKE,
	TLS,
};

enum { CHANGE_CIPHER_SPEC = 20, ALERT, HANDSHAKE, APPLICATION_DATA };

#define RECORD_HEADER 5
#define MAX_HANDSHAKE_RECORDS 8
// What TLS adds to a message, with the usual ciphers.
#define TLS13_OVERHEAD 22
#define TLS12_OVERHEAD 29
// TLS 1.3 disguises an alert as two bytes of data.
#define TLS13_ALERT (TLS13_OVERHEAD + 2)
#define TLS12_ALERT (TLS12_OVERHEAD + 2)

struct handshake {
	__u32 next_record;
	bool cipher_changed;
};

// identify names the protocol of a packet from the client.
__noinline int identify(struct __sk_buff *skb, const struct packet *packet)
{
	if (!packet)
		return OPAQUE;
	__u64 word = first_bytes(skb, packet);
	if (starts_with(word, "\x16\x03") && (__u8)(word >> 40) == 1) // ClientHello
		return TLS_HANDSHAKE;
	if (starts_with(word, "\x17\x03\x03"))
		return TLS;
	if (starts_with(word, "PRI * HT") || starts_with_frames(skb, packet, false))
		return HTTP2;
	return OPAQUE;
}

// skip_handshake follows the client's records, and reports whether the handshake ends in this
// packet. If so, next_record is where its first request begins.
__noinline int skip_handshake(struct __sk_buff *skb, const struct packet *packet, struct handshake *handshake)
{
	if (!packet || !handshake)
		return false;
	if (after(packet->seq, handshake->next_record))
		handshake->next_record = packet->seq;
	bool encrypted = false;
	for (int i = 0; i < MAX_HANDSHAKE_RECORDS; i++) {
		__u8 header[RECORD_HEADER];
		if (!peek(skb, packet, handshake->next_record, header, sizeof(header)))
			break;
		__u32 type = header[0], length = header[3] << 8 | header[4];
		if (type < CHANGE_CIPHER_SPEC || type > APPLICATION_DATA)
			return true;
		handshake->next_record += RECORD_HEADER + length;
		// Finished is known by its size: in TLS 1.3 that of a SHA-256 or SHA-384 hash, and in
		// TLS 1.2 less than any second ClientHello.
		if (type == APPLICATION_DATA && (length == 53 || length == 69))
			return true;
		if (type == HANDSHAKE && handshake->cipher_changed && length < 100)
			return true;
		handshake->cipher_changed |= type == CHANGE_CIPHER_SPEC;
		encrypted |= type == APPLICATION_DATA;
	}
	return encrypted;
}

static __always_inline bool is_tls12_alert(struct __sk_buff *skb, const struct packet *packet)
{
	return payload_size(packet) <= TLS12_ALERT && starts_with(first_bytes(skb, packet), "\x15\x03");
}

// is_control_sized reports whether a TLS packet has the size of the HTTP/2 frames that get no reply:
// an acknowledgement of settings or of a ping, a window update or a reset.
static __always_inline bool is_control_sized(const struct packet *packet)
{
	const __u64 sizes = 1 << 9 | 1 << 13 | 1 << 17 | 1 << (13 + 13) | 1 << (13 + 17);
	__u32 size = payload_size(packet);
	return size < 64 && (sizes << TLS13_OVERHEAD | sizes << TLS12_OVERHEAD) >> size & 1;
}

// is_notification recognises what PostgreSQL and Redis send to their subscribers.
static __always_inline bool is_notification(__u64 word)
{
	return starts_with(word, "A\0\0") || starts_with(word, "*3\r\n$7\r\n") || starts_with(word, "*4\r\n$8\r\n") ||
	       starts_with(word, ">3\r\n") || starts_with(word, ">4\r\n");
}

// asks_for_tls recognises the message with which a PostgreSQL client begins its handshake.
static __always_inline bool asks_for_tls(struct __sk_buff *skb, const struct packet *packet)
{
	return payload_size(packet) == 8 && starts_with(first_bytes(skb, packet), "\0\0\0\x08\x04\xd2\x16\x2f");
}
