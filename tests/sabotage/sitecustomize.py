"""On PYTHONPATH, this makes the last rank or the engine misbehave, as the variable SABOTAGE says."""

import os
import re
import sys
import time


def sleep_for_ever():
    time.sleep(3600)


def spin_holding_the_gil():
    re.fullmatch("(a+)+b", "a" * 100)


def raise_error():
    raise ZeroDivisionError("planted")


def sabotage_rank():
    from workers.layers.mlp import GatedMlp

    build, forward = GatedMlp.__init__, GatedMlp.forward

    def build_badly(self, context, *arguments):
        build(self, context, *arguments)
        self.context = context
        if moment == "load" and context.rank == len(context.shards) - 1:
            globals()[name]()

    def forward_badly(self, x):
        progress = self.context.slot.read()
        if name == "crawl":
            time.sleep(0.3)
        elif (progress.step, progress.layer, self.context.rank) == (5, 1, len(self.context.shards) - 1):
            if name == "skip_collective":
                return x
            globals()[name]()
        return forward(self, x)

    GatedMlp.__init__, GatedMlp.forward = build_badly, forward_badly


def sabotage_engine():
    from engine_proc.core.scheduler import Scheduler

    plan = Scheduler.plan
    Scheduler.plan = lambda self, epoch: plan(self, epoch) if self.num_steps < 4 else globals()[name]()


moment, name = os.environ["SABOTAGE"].split(":")
if moment != "engine":
    os.register_at_fork(after_in_child=sabotage_rank)
elif "engine_proc" in sys.orig_argv:
    sabotage_engine()
