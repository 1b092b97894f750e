"""On a GPU, every family and format matches its library, in graphs and outside them."""

import pytest

pytest.importorskip("peft")
pytest.importorskip("compressed_tensors")

from tests.support.formats import CASES, EVERYTHING, Built, assert_matches


@pytest.mark.parametrize(
    ("case", "tp"), [*((case, 1) for case in CASES.values()), (EVERYTHING, 2)], ids=[*CASES, "all at once, two ranks"]
)
def test_it_matches_its_library(start, tmp_path, case, tp):
    built = Built.of(case, tmp_path)
    prompts, params = built.requests(case.lengths, 2)
    with start(built.served, tp, **built.options) as engine:
        assert_matches(case, built.errors_by_adapter(params, engine.generate(prompts, params)))
