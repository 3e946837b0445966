#!/bin/sh
# generate.sh NAME [bpf2go flags]: compiles c/NAME.c to NAME_bpfel.o and its Go types.
# The compiler is pinned because the objects are committed and must rebuild to the same bytes.
set -eu
name=$1
shift
exec go tool bpf2go -cc clang-19 -strip llvm-strip-19 -target bpfel "$@" "$name" "c/$name.c" -- \
	-mcpu=v3 -Wall -Wextra -Wno-unused-parameter -Werror
