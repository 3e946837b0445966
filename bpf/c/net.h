// The parts of the kernel's networking interface and structures that the socket programs use.
#pragma once

#include "kernel.h"

enum { SOCK_STREAM = 1, SOCK_DGRAM = 2 };
enum { IPPROTO_HOPOPTS = 0, IPPROTO_TCP = 6, IPPROTO_UDP = 17, IPPROTO_ROUTING = 43, IPPROTO_DSTOPTS = 60 };
enum { TCP_FIN = 0x01, TCP_SYN = 0x02, TCP_RST = 0x04, TCP_PSH = 0x08, TCP_ACK = 0x10, TCP_ECN_FLAGS = 0xc0 };
enum { TCP_LISTEN = 10 };
enum { TCP_CHRONO_RWND_LIMITED = 2 };
enum { BPF_SK_STORAGE_GET_F_CREATE = 1 };

struct bpf_spin_lock {
	__u32 val;
};

struct bpf_sock {
	__u32 type;
	__u32 src_port;
	__u32 state;
} __relocated;

struct __sk_buff {
	__u32 len;
	__u32 data;
	__u32 data_end;
	__u32 gso_segs;
	struct bpf_sock *sk;
} __relocated;

typedef struct {
	int counter;
} __relocated atomic_t;

struct numa_drop_counters {
	atomic_t drops0;
	atomic_t drops1;
} __relocated;

struct sock {
	atomic_t sk_drops;
	struct numa_drop_counters *sk_drop_counters;
	__u32 sk_ack_backlog;
	__u32 sk_max_ack_backlog;
} __relocated;

struct tcp_sock {
	__u32 rcv_nxt;
	__u32 copied_seq;
	__u32 rcv_wnd;
	__u32 snd_nxt;
	__u32 snd_una;
	__u32 snd_wnd;
	__u32 write_seq;
	__u32 srtt_us;
	__u16 advmss;
	__u8 chrono_type;
	__u64 tcp_clock_cache;
} __relocated;

// Sequence numbers wrap.
static __always_inline bool after(__u32 a, __u32 b)
{
	return (__s32)(a - b) > 0;
}
