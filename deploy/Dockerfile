# From the root of the repository: docker build -f deploy/Dockerfile -t kvmesh:0.1.0 .
ARG PYTHON=python:3.12-slim-bookworm

FROM ${PYTHON} AS build
ARG EXTRAS=server,gpu
COPY . /source
# NIXL asks for torch, several gigabytes that a node never imports, so it goes in without its dependencies.
RUN python -m venv /opt/kvmesh \
    && /opt/kvmesh/bin/pip install --no-cache-dir "/source[${EXTRAS}]" \
    && /opt/kvmesh/bin/pip install --no-cache-dir --no-deps "$(grep -o 'nixl-cu12==[0-9.]*' /source/pyproject.toml)"

FROM ${PYTHON}
# UCX comes in NIXL's wheel, and loads the RDMA drivers from the system.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 kvmesh \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home kvmesh
COPY --from=build /opt/kvmesh /opt/kvmesh
ENV PATH=/opt/kvmesh/bin:$PATH PYTHONUNBUFFERED=1
USER 10001:10001
ENTRYPOINT ["kvmesh"]
CMD ["--help"]
