# UCX over RDMA. UCX has no authentication and a NetworkPolicy does not guard the host's network:
# whoever can reach the fabric can write to a node's memory.
#
# RDMA locks the whole arena, so the container runtime needs LimitMEMLOCK=infinity.
# IPC_LOCK is no substitute, since Kubernetes gives added capabilities only to root.
node:
  transport: ucx
  fabric: ib0
  hostNetwork: true
  resources:
    limits:
      # Whatever your RDMA device plugin calls its resource.
      rdma/hca_shared_devices_a: 1
