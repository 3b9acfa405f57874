"""`python tether.py PARENT_PID COMMAND...` becomes the command, which the kernel then kills when its parent dies.

A program of its own, because running Python between fork and exec can deadlock a parent that has threads.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(sys.argv[1]):
        os.execvp(sys.argv[2], sys.argv[2:])
