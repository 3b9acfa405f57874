"""An engine in a process of its own, which stops in the middle of a copy.

python -m support.engine_process SOCKET store|retrieve
"""

import signal
import sys

import kvmesh
from kvmesh_ops.cpu_copier import CpuCopier
from support.pages import Pages

TOKENS = list(range(1024))


def freeze_before(name):
    copy = getattr(CpuCopier, name)

    def frozen(*arguments):
        signal.raise_signal(signal.SIGSTOP)
        copy(*arguments)

    setattr(CpuCopier, name, frozen)


if __name__ == "__main__":
    pages = Pages()
    cache = pages.register(kvmesh.connect(sys.argv[1], timeout=20))
    if sys.argv[2] == "store":
        freeze_before("gather")
        print(pages.store(cache, TOKENS))
    else:
        pages.store(cache, TOKENS)
        freeze_before("scatter")
        print(pages.load(cache, TOKENS))
