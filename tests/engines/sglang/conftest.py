"""Run with the Python of scripts/sglang_env.sh. SGLang's classes are the real ones, on a CPU."""

import importlib.abc
import importlib.machinery
import os
import sys
from unittest.mock import MagicMock

os.environ |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1"}

import transformers.utils


class NoTorchvision(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """SGLang imports torchvision for its image models, and PyPI has no build of it for a CPU torch."""

    def find_spec(self, name, path=None, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith("torchvision") else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


transformers.utils.is_torchvision_available()  # it remembers the answer
sys.meta_path.append(NoTorchvision())
