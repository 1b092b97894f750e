"""Token bytes, stop strings and streamed text."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from client.outputs.detokenizer import Detokenizer
from engine_wire.messages.client_messages import Request
from engine_wire.options.sampling_params import SamplingParams
from tests.simulator.bench import outputs_for
from tests.support.servers import REAL_MODEL
from tests.support.trained import tokenizer_of

TEXT = st.text("ab \né漢🙂", max_size=25)


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_of(REAL_MODEL)


def stream(tokenizer, token_ids, **params):
    """What a caller sees if the model produces these tokens."""
    request = Request("r", (1,), SamplingParams(max_tokens=len(token_ids), **params))
    return list(map(Detokenizer(tokenizer, request, 0).push, outputs_for(request, token_ids, tokenizer.vocabulary)))


def test_every_token_has_the_text_that_transformers_decodes(tokenizer):
    oracle = transformers.AutoTokenizer.from_pretrained(REAL_MODEL).backend_tokenizer
    expected = oracle.decode_batch([[token_id] for token_id in range(49_152)])
    assert [each.decode(errors="replace") for each in tokenizer.vocabulary.token_bytes] == expected


@given(TEXT.filter(bool), st.lists(st.text("ab é🙂", min_size=1, max_size=3), max_size=3))
def test_streamed_text_is_the_plain_text_cut_at_the_first_stop(tokenizer, text, stops):
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    deltas = stream(tokenizer, token_ids, stop=stops)

    def text_of(count):
        return b"".join(tokenizer.token_bytes[each] for each in token_ids[:count]).decode(errors="ignore")

    seen = text_of(len(deltas))
    cut = min((seen.index(stop) for stop in stops if stop in seen), default=None)
    assert not any(stop in text_of(len(deltas) - 1) for stop in stops)
    assert "".join(delta.text for delta in deltas) == (text if cut is None else text[:cut])
    assert deltas[-1].finish_reason == ("length" if cut is None else "stop")


def test_half_a_character_at_the_end_becomes_a_replacement_character(tokenizer):
    lead_byte = tokenizer.token_bytes.index(b"\xe2")
    assert [delta.text for delta in stream(tokenizer, [lead_byte])] == ["\ufffd"]


def test_text_held_for_a_stop_is_released_at_the_end_of_sequence(tokenizer):
    deltas = stream(tokenizer, [*tokenizer.encode("Hello", add_special_tokens=False), 2], stop="lo!")
    assert [(delta.text, delta.finish_reason) for delta in deltas] == [("Hel", None), ("lo", "stop")]


def test_a_sentencepiece_style_tokenizer_keeps_its_spaces_and_byte_tokens(tiny):
    tokenizer = tokenizer_of(tiny)
    token_ids = tokenizer.encode("a bé ab", add_special_tokens=True)
    assert token_ids[0] == 1
    assert "".join(delta.text for delta in stream(tokenizer, [*token_ids, 18])) == " a bé ab"
