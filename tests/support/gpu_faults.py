"""Checks of the incident that a hang on the GPU must produce."""

from tests.gpu import traps

HANG_TIMEOUT_S = 3


def blame(incident):
    return incident["kind"], list(incident["ranks"])


def progress_of(incident):
    return [progress for _, progress in sorted(incident["progress"].items())]


def check_trapped_hang(incident, tp):
    assert blame(incident) == ("rank_hung", [tp - 1])
    *peers, culprit = progress_of(incident)
    assert (culprit["step"], culprit["layer"], culprit["entered"]) == (traps.STEP, traps.LAYER, culprit["left"])
    assert culprit["phase"] == "forward"
    for peer in peers:
        assert (peer["entered"], peer["left"]) == (culprit["entered"] + 1, culprit["left"])
    assert incident["detected_after_s"] < HANG_TIMEOUT_S + 1


def check_sampler_hang(incident, tp):
    assert blame(incident) == ("rank_hung", [tp - 1])
    assert f"is stuck in step {traps.STEP}, while sampling" in incident["summary"]
