"""On PYTHONPATH, this plants the trap that the variable TRAP names in each rank."""

import os
import sys

if sys.orig_argv[-1] == "workers":
    if os.environ["TRAP"] == "dry_run":
        os.environ["TRITON_INTERPRET"] = "0"  # only the engine had to believe in the interpreter
        from tests.gpu import dry_run

        dry_run.plant()
    else:
        from tests.gpu import traps

        traps.plant(os.environ["TRAP"])
