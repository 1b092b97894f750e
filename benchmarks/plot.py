"""The plot of benchmarks.serve."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.load import Workload

_OURS, _PEERS, _LIMIT = "#1f6feb", "#8c959f", "#eaeef2"


class Bar(NamedTuple):
    name: str
    rates: Sequence[float]  # of each round
    limit: float
    is_ours: bool


def draw(panels: Mapping[Workload, Sequence[Bar]], title: str, path: Path) -> None:
    figure = Figure(figsize=(1.5 + 2.6 * len(panels), 3.4), layout="constrained")
    figure.suptitle(f"{title}. Tokens a second; the pale bar is the limit.", fontsize=10)
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (workload, bars) in zip(row, panels.items(), strict=True):
        names, medians = [bar.name for bar in bars], [statistics.median(bar.rates) for bar in bars]
        axes.barh(names, [bar.limit for bar in bars], color=_LIMIT)
        drawn = axes.barh(names, medians, color=[_OURS if bar.is_ours else _PEERS for bar in bars])
        axes.bar_label(drawn, fmt="{:,.0f}", padding=3, fontsize=9)
        axes.set_title(_caption(workload), fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].invert_yaxis()
    figure.savefig(path, dpi=100)


def _caption(workload: Workload) -> str:
    if workload.tokens_out == 1:
        return f"prefill of {workload.tokens_in:,} tokens"
    streams = f"{workload.streams} stream{'s' * (workload.streams > 1)}"
    if not workload.times_prefill:
        return f"{streams} after {workload.tokens_in:,} tokens"
    return f"{streams}, {workload.tokens_in} in and {workload.tokens_out} out"
