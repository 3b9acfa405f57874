"""The connector, with each worker beside a node of its own. On several machines, one path would do that."""

import os

from vllm.distributed import get_world_group

import kvmesh.vllm


class RanksApart(kvmesh.vllm.KVMeshConnector):
    def register_kv_caches(self, kv_caches):
        os.environ["KVMESH_SOCKET"] = os.environ["SOCKETS_BY_RANK"].split(os.pathsep)[get_world_group().rank]
        super().register_kv_caches(kv_caches)
