#!/bin/sh
# Runs `freshrank` with the kernels that were compiled when the image was built.
set -eu

bin=$(dirname "$0")
. "$bin/freshrank-kernel-target.sh"
choose_kernel_target /proc/cpuinfo

# Numba will not read a cache that it cannot write to, so it gets a copy.
export NUMBA_CACHE_DIR="${NUMBA_CACHE_DIR:-${TMPDIR:-/tmp}/kernels}"
if ! { mkdir -p "$NUMBA_CACHE_DIR" && cp -R --no-preserve=mode "$bin/../kernels/." "$NUMBA_CACHE_DIR"; }; then
    echo "warning: cannot copy the kernels to $NUMBA_CACHE_DIR, so they will be compiled now;" \
        "mount a writable volume at ${TMPDIR:-/tmp}, which loading a model needs too" >&2
fi

exec "$bin/freshrank" "$@"
