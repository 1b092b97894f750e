"""Running a recorded step on this engine's ranks, apart from the scheduler."""

from engine_proc.core.faults.injection import Injector
from engine_proc.core.faults.replay_plans import plans_for
from engine_proc.executor.deployment import Deployment
from engine_proc.executor.rank_group import RankFaultError
from engine_proc.rank_supervisor import RankSupervisor
from engine_wire.messages.client_messages import Replay, Replayed, Vocabulary
from engine_wire.messages.rank_messages import StepPlan
from engine_wire.messages.row_results import RowError


def run_again(
    replay: Replay, vocabulary: Vocabulary, deployment: Deployment, supervisor: RankSupervisor, injector: Injector
) -> Replayed:
    """A fault of the ranks becomes an incident as any other does, before this returns."""
    group, prompts = (
        deployment.group,
        {recorded.request.request_id: recorded.request.prompt_token_ids for recorded in replay.rows},
    )
    plans = plans_for(replay, vocabulary, deployment.config, group.epoch)
    plan: StepPlan | None = next(plans)
    while plan:
        following = next(plans, None)
        try:
            result = group.run(plan if following else injector.arm(plan, prompts.__getitem__))
        except RankFaultError as fault:
            supervisor.recover(fault, None)
            return Replayed(has_reached_step=not following)
        errors = {
            row.request_id: each.message
            for row, each in zip(plan.rows, result.results, strict=True)
            if isinstance(each, RowError)
        }
        if errors:
            return Replayed(not following, errors)
        plan = following
    return Replayed(has_reached_step=True)
