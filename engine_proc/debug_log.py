"""The engine's lines for --log-level debug. They hold ids and counts, and never a token."""

from collections.abc import Callable

from engine_wire.messages.client_messages import Abort, Command, EngineOutputs, Notice, Recall, Request
from engine_wire.messages.rank_messages import StepPlan

_MAX_NAMED = 8


class DebugLog:
    def __init__(self, send: Callable[[Notice], None]) -> None:
        self._send = send
        self._last_batch: tuple[set[str], int] = set(), 0  # its requests and tokens

    def on_command(self, command: Command) -> None:
        match command:
            case Request(request_id, prompt):
                num_resumed = sum(map(len, command.unfinished.values()))
                resumed = f", and {num_resumed} generated before" if num_resumed else ""
                self._say(f"Request {request_id} waits, with {len(prompt)} prompt tokens{resumed}")
            case Abort(request_id):
                self._say(f"Request {request_id} is aborted")
            case Recall(request_id):
                self._say(f"Request {request_id} is taken back, to run later or on another engine")

    def on_step(self, plan: StepPlan, report: EngineOutputs) -> None:
        """Describe a committed step, unless it is like the one before, as most decode steps are."""
        assert report.step
        before, batch = self._last_batch, ({row.request_id for row in plan.rows}, report.step.num_tokens)
        self._last_batch = batch
        if batch != before:
            counts, joined = report.status.requests, sorted(batch[0] - before[0])
            more = f" and {len(joined) - _MAX_NAMED} more" if len(joined) > _MAX_NAMED else ""
            duration_ms = 1000 * report.step.duration_s
            self._say(
                f"Step {plan.step}: {batch[1]} tokens in {len(plan.rows)} rows, {duration_ms:.1f} ms. "
                f"Waiting: {counts.waiting + counts.swapped}. KV blocks in use: {report.status.kv.used_blocks}. "
                f"Preemptions so far: {counts.preemptions}."
                + (f" Joined: {', '.join(joined[:_MAX_NAMED])}{more}." if joined else "")
            )

    def _say(self, text: str) -> None:
        self._send(Notice(text, is_debug=True))
