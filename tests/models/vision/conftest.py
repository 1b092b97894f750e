import pytest


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Tiny vision checkpoints, by family."""
    from tests.support.vision_checkpoints import FAMILIES, write_vision_checkpoint

    return {family: write_vision_checkpoint(tmp_path_factory.mktemp(family), family) for family in FAMILIES}
