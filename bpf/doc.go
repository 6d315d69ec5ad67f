// Package bpf holds the fast path's programs: their C source in c/, and what bpf2go makes of it.
//
// The generated files are committed, so building Shunt needs no clang. `make generate` renews them.
package bpf

//go:generate go tool bpf2go -cc clang-14 -strip llvm-strip-14 -target bpfel -type probe -type outcome -type admission -type check -type encapsulation -type plan -type budget -type slot -type mode -type owner_kind -type nat_kind -type masquerade -type ends -type misses -type tuple -type flow_key -type stream_flag -type stream_run -type zone -type import -type state -type status -type status_flag -type set -type connection -type connection_key -type zone_range -type path_kind -type shared_program -type router_device -type meter_rule -type crossing -type filter_rule -type filter_number -type filter_size -type router_mark Shunt c/shunt.c -- -O2 -mcpu=v3 -Wall -Wextra -Werror -fno-strict-aliasing -idirafter /usr/include/x86_64-linux-gnu -idirafter /usr/include/aarch64-linux-gnu
