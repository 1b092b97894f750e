"""On PYTHONPATH, this plants the trap that the variable TRAP names in each rank."""

import os
import sys

if sys.orig_argv[-1] == "workers":
    from tests.gpu.traps import plant

    plant(os.environ["TRAP"])
