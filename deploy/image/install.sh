#!/bin/sh
# Installs Freshrank and its compiled kernels into a new virtual environment. Run it from the repository's root.
set -eu

case "${2-}" in
cpu) package=".[kafka,parquet,remote,tracing]" ;;
gpu | tensorrt) package=".[$2,kafka,parquet,remote,tracing]" ;;
*)
    echo "usage: install.sh ABSOLUTE_FOLDER cpu|gpu|tensorrt" >&2
    exit 2
    ;;
esac
prefix=$1

python3 -m venv "$prefix"
"$prefix/bin/python" -m pip install --disable-pip-version-check "$package" \
    --constraint constraints.txt --constraint deploy/image/constraints-cuda.txt
"$prefix/bin/python" -m pip uninstall --yes pip
# An image is never left to fall back to grpcio.
"$prefix/bin/python" -I -c "import freshrank.api.grpc._native"

if [ "$2" = cpu ]; then
    # ONNX Runtime opens these only when a session asks for a GPU.
    rm -f "$prefix"/lib/python*/site-packages/onnxruntime/capi/libonnxruntime_providers_cuda.so \
        "$prefix"/lib/python*/site-packages/onnxruntime/capi/libonnxruntime_providers_tensorrt.so
fi

install -m 755 deploy/image/entrypoint.sh "$prefix/bin/freshrank-entrypoint"
install -m 644 deploy/image/kernel-target.sh "$prefix/bin/freshrank-kernel-target.sh"
{ echo "#!$prefix/bin/python -IS" && cat deploy/image/probe.py; } >"$prefix/bin/freshrank-probe"
chmod 755 "$prefix/bin/freshrank-probe"

# -I keeps the sources in this folder off the path.
. deploy/image/kernel-target.sh
choose_kernel_target /proc/cpuinfo
NUMBA_CACHE_DIR="$prefix/kernels" ORT_DISABLE_TELEMETRY=1 "$prefix/bin/python" -I deploy/image/compile_kernels.py
chmod -R a+rX "$prefix/kernels"
