"""On PYTHONPATH, this makes the last rank misbehave, as the variable SABOTAGE says."""

import os
import re
import time


def sleep_for_ever():
    time.sleep(3600)


def spin_holding_the_gil():
    re.fullmatch("(a+)+b", "a" * 100)


def raise_error():
    raise ZeroDivisionError("planted")


def sabotage():
    from workers.layers.mlp import GatedMlp

    moment, name = os.environ["SABOTAGE"].split(":")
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


os.register_at_fork(after_in_child=sabotage)
