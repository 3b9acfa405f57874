"""kvmesh as a storage backend of SGLang's hierarchical cache."""

from kvmesh.sglang.storage import KVMeshStorage

__all__ = ["KVMeshStorage"]
