# From the repository's root:
#   docker build -f deploy/Dockerfile -t freshrank:0.1.0 .
#   docker build -f deploy/Dockerfile -t freshrank:0.1.0-gpu --build-arg VARIANT=gpu .
ARG BASE=python:3.11-slim-bookworm
# Its C library must be no newer than BASE's.
ARG RUST=rust:1-slim-bookworm
ARG VARIANT=cpu

FROM ${RUST} AS transport
WORKDIR /src
COPY transport transport
RUN PYO3_NO_PYTHON=1 cargo build --release --features python --manifest-path transport/Cargo.toml --target-dir target

FROM ${BASE} AS cpu

# From `cpu`, not BASE: buildah misses that the default VARIANT needs that stage, and would look for it in a registry.
FROM cpu AS build
ARG VARIANT
WORKDIR /src
COPY LICENSE README.md constraints.txt pyproject.toml ./
COPY clients/python/freshrank_client clients/python/freshrank_client
COPY deploy/image deploy/image
COPY server server
COPY session_group session_group
COPY transport transport
COPY --from=transport /src/target/release/libfreshrank_transport.so server/freshrank/api/grpc/_native.abi3.so
RUN PIP_NO_CACHE_DIR=1 sh deploy/image/install.sh /opt/freshrank ${VARIANT}

# The CUDA libraries are Python packages. The driver comes from the host, which some clusters mount at this path.
FROM ${BASE} AS gpu
ENV FRESHRANK_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM gpu AS tensorrt

FROM ${VARIANT}
LABEL org.opencontainers.image.title=Freshrank org.opencontainers.image.licenses=Apache-2.0
# Numba finds a cached kernel by the path of its source, so the folder must keep its name.
COPY --from=build /opt/freshrank /opt/freshrank
# Everything that is written goes under /tmp, caches included, so the root can be read-only.
ENV PATH=/opt/freshrank/bin:$PATH HOME=/tmp FRESHRANK_HOST=0.0.0.0
USER 10001:10001
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["freshrank-probe", "ready"]
ENTRYPOINT ["freshrank-entrypoint"]
CMD ["serve", "/models"]
