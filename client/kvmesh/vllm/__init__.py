"""The connector for vLLM. Importing this package imports vLLM."""

from kvmesh.vllm.connector import KVMeshConnector

__all__ = ["KVMeshConnector"]
