"""Who is to blame for a fault: a pure function of what can be seen of each rank."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine_wire.incidents import IncidentKind
from engine_wire.processes import ProcessState, describe_exit
from engine_wire.progress import Progress
from engine_wire.rank_messages import RankFailed


@dataclass(frozen=True)
class RankView:
    rank: int
    process: ProcessState
    progress: Progress
    heartbeats: int
    owes_answer: bool
    failure: RankFailed | None = None


@dataclass(frozen=True)
class Verdict:
    kind: IncidentKind
    ranks: tuple[int, ...]
    summary: str
    detected_after_s: float


def judge(views: Sequence[RankView], silent_ranks: Sequence[int], after_s: float) -> Verdict:
    """Explain a fault that is known to exist. The first rule that fits decides."""

    def blame(kind: IncidentKind, accounts: dict[int, str]) -> Verdict:
        sentences = [f"Rank {rank} (pid {views[rank].process.pid}) {text}." for rank, text in accounts.items()]
        waiting = [view for view in views if view.progress.in_collective and view.rank not in accounts]
        if waiting and kind == "rank_hung":
            verb = "has" if len(waiting) == 1 else "have"
            sentences.append(f"{_name(waiting)} {verb} waited in {_collective(waiting[0])} for {after_s:.1f} s.")
        return Verdict(kind, tuple(accounts), " ".join(sentences), after_s)

    if dead := {
        view.rank: f"{describe_exit(view.process.exit_code)} {_where(view)}"
        for view in views
        if view.process.exit_code is not None
    }:
        return blame("rank_dead", dead)
    # A stopped rank has usually entered its collective, so its slot would not give it away.
    if stopped := {view.rank: f"is stopped {_where(view)}" for view in views if view.process.is_stopped}:
        return blame("rank_hung", stopped)
    if raised := {
        view.rank: f"failed {_where(view)}: {view.failure.error.rstrip('.')}"
        for view in views
        if view.failure and not view.failure.in_collective
    }:
        return blame("rank_error", raised)
    if outside := {
        view.rank: f"is stuck {_where(view)}" for view in views if view.owes_answer and not view.progress.in_collective
    }:
        return blame("rank_hung", outside)
    if desync := _find_desync(views, after_s):
        return desync
    if silent := {rank: f"has stopped its heartbeat {_where(views[rank])}" for rank in silent_ranks}:
        return blame("rank_hung", silent)
    errors = "".join(f" Rank {view.rank} reports: {view.failure.error}" for view in views if view.failure)
    summary = f"Every rank is alive, but {_collective(views[0])} does not complete: the link has failed.{errors}"
    return Verdict("link", (), summary, after_s)


def _find_desync(views: Sequence[RankView], after_s: float) -> Verdict | None:
    """Ranks that disagree on their latest collective. The culprits are those outside a strict majority."""
    camps: dict[tuple[int, str, int], list[RankView]] = {}
    for view in views:
        key = (view.progress.entered, view.progress.collective, view.progress.collective_size)
        camps.setdefault(key, []).append(view)
    numbers = {number for number, _, _ in camps}
    # Being one collective apart is normal, unless the rank behind thinks that the step is over.
    finished_early = len(numbers) > 1 and any(not view.owes_answer and not view.failure for view in views)
    if len(numbers) == len(camps) and not finished_early:
        return None
    culprits = sorted(view.rank for camp in camps.values() if 2 * len(camp) <= len(views) for view in camp)
    accounts = [
        f"{_name(camp).lower()} reached {_collective(camp[0])} of {size:,} elements"
        for (_, _, size), camp in camps.items()
    ]
    return Verdict("desync", tuple(culprits), f"The ranks are out of step: {'; '.join(accounts)}.", after_s)


def _where(view: RankView) -> str:
    progress = view.progress
    if progress.phase == "forward":
        return f"in step {progress.step:,}, layer {progress.layer}"
    if progress.phase == "sampling":
        return f"in step {progress.step:,}, while sampling"
    return f"while {progress.phase}"


def _collective(view: RankView) -> str:
    return f"{view.progress.collective} {view.progress.entered:,}"


def _name(views: Sequence[RankView]) -> str:
    *others, last = (str(view.rank) for view in views)
    return f"Ranks {', '.join(others)} and {last}" if others else f"Rank {last}"
