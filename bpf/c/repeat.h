#pragma once

#include "kernel.h"

// Defines name, which calls step until that returns false, up to a million times. Linux 5.15 has no
// bpf_loop, but its verifier checks a global function only once.
#define REPEAT_100(name, step, cursor_type)            \
	__noinline int name(cursor_type *cursor)       \
	{                                              \
		if (!cursor)                           \
			return false;                  \
		_Pragma("nounroll")                    \
		for (int i = 0; i < 100; i++)          \
			if (!step(cursor))             \
				return false;          \
		return true;                           \
	}
#define REPEAT(name, step, cursor_type)                   \
	REPEAT_100(name##_100, step, cursor_type)         \
	REPEAT_100(name##_10000, name##_100, cursor_type) \
	REPEAT_100(name, name##_10000, cursor_type)
