"""echo, prompt_logprobs and max_tokens 0, as evaluation harnesses use them."""

import pytest
import torch

from tests.support import trained
from tests.support.parity import oracle
from tests.support.servers import CHAT, COMPLETIONS, REAL_MODEL, Server

TEXT = "The ferry left the harbour at dawn, and 漢字 was painted on its side. " * 7  # two steps, and several slices


@pytest.fixture(scope="module")
def reference():
    token_ids = trained.tokenizer().encode(TEXT)
    with torch.no_grad():
        return token_ids, oracle(REAL_MODEL)(torch.tensor([token_ids])).logits[0].log_softmax(-1)


@pytest.fixture
def float32_server():
    """A server for checking token ranks, since bfloat16 swaps tokens that are nearly tied."""
    with Server(REAL_MODEL, "--tp", 4, "--dtype", "float32", "--max-model-len", 256) as server:
        yield server.ready()


def test_echoed_logprobs_are_those_of_transformers_even_when_the_prompt_is_cached(server, reference):
    token_ids, expected = reference
    body = {"prompt": [token_ids, token_ids[:40]], "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    first, again = server.post(COMPLETIONS, **body), server.post(COMPLETIONS, **body)
    whole, part = (choice["logprobs"] for choice in first["choices"])
    assert again["choices"] == first["choices"]
    assert (whole["token_logprobs"][0], whole["top_logprobs"][0]) == (None, None)
    assert part["token_logprobs"][:40] == whole["token_logprobs"][:40]
    own = expected[torch.arange(len(token_ids) - 1), token_ids[1:]]
    assert whole["token_logprobs"][1:-1] == pytest.approx(own.tolist(), abs=0.1)
    assert [max(top.values()) for top in whole["top_logprobs"][1:]] == pytest.approx(
        expected.amax(-1).tolist(), abs=0.1
    )
    assert first["choices"][0]["text"].startswith(TEXT)


def test_with_no_tokens_to_generate_each_choice_is_the_prompt(server):
    text = "<|im_start|>Où est 漢字?"
    reply = server.post(COMPLETIONS, prompt=text, echo=True, logprobs=0, max_tokens=0, n=2)
    first, second = reply["choices"]
    assert (first["text"], first["finish_reason"], reply["usage"]["completion_tokens"]) == (text, "length", 0)
    assert first | {"index": 1} == second
    tokens, offsets = first["logprobs"]["tokens"], first["logprobs"]["text_offset"]
    assert len(tokens) == reply["usage"]["prompt_tokens"]
    assert all(text.startswith(token, at) for token, at in zip(tokens, offsets, strict=True) if "\\x" not in token)


def test_a_prompt_of_one_token_has_no_score(server):
    [choice] = server.post(COMPLETIONS, prompt=[504], echo=True, logprobs=1, max_tokens=0)["choices"]
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == (trained.tokenizer().decode([504]), [None])


def test_an_echo_streams_as_it_comes_whole(server):
    body = {"prompt": "One, two,", "echo": True, "logprobs": 2, "max_tokens": 3, "seed": 1}
    [whole] = server.post(COMPLETIONS, **body)["choices"]
    parts = [event["choices"][0] for event in server.events(COMPLETIONS, **body)]
    assert "".join(part["text"] for part in parts) == whole["text"] == "".join(whole["logprobs"]["tokens"])
    assert {name: [each for part in parts for each in part["logprobs"][name]] for name in whole["logprobs"]} == whole[
        "logprobs"
    ]
    spans = trained.tokenizer()(body["prompt"], return_offsets_mapping=True)["offset_mapping"]
    assert whole["logprobs"]["text_offset"][: len(spans) + 1] == [0, *(end for _, end in spans)]


@pytest.mark.slow
def test_prompt_logprobs_give_ranks_in_vllms_shape(float32_server, reference):
    token_ids, expected = reference
    [choice] = float32_server.post(COMPLETIONS, prompt=token_ids[:6], prompt_logprobs=2, max_tokens=1)["choices"]
    nothing, *positions = choice["prompt_logprobs"]
    assert (nothing, choice["logprobs"]) == (None, None)
    for token_id, found, logprobs in zip(token_ids[1:6], positions, expected[:5], strict=True):
        assert list(found) == list(map(str, dict.fromkeys([token_id, *logprobs.topk(2).indices.tolist()])))
        assert found[str(token_id)]["rank"] == pytest.approx(1 + (logprobs > logprobs[token_id]).sum().item(), rel=0.02)
    assert positions[0][str(token_ids[1])]["decoded_token"] == trained.tokenizer().decode([token_ids[1]])


def test_a_chat_has_prompt_logprobs_too(server):
    reply = server.post(CHAT, messages=[{"role": "user", "content": "Hi"}], prompt_logprobs=0, max_tokens=0)
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
