"""`generate()` for Hugging Face transformers, with prefixes from kvmesh."""

from kvmesh.transformers.generation import CachedModel
from kvmesh.transformers.pages import Outcome

__all__ = ["CachedModel", "Outcome"]
