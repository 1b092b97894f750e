"""Completions and chat, through the openai package."""

import contextlib
import itertools
import json

import openai
import pytest

from tests.support import trained
from tests.support.servers import COMPLETIONS, REAL_MODEL, wait_for

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEEKDAYS = "Monday, Tuesday, Wednesday, Thursday,"
COUNTING = {"model": REAL_MODEL, "prompt": "1, 2, 3, 4, 5, 6, 7,", "temperature": 0}


@pytest.fixture(scope="module")
def answer():
    return trained.chat(QUESTION)


def counted(max_tokens):
    return trained.completion(COUNTING["prompt"], max_tokens)


def test_chat(client, answer):
    reply = client.chat.completions.create(model=REAL_MODEL, messages=QUESTION, temperature=0)
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", answer.text, "stop")
    usage, counts = reply.usage, (answer.num_prompt_tokens, len(answer.tokens))
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (*counts, sum(counts))
    assert (reply.object, reply.model, choice.logprobs) == ("chat.completion", REAL_MODEL, None)


def test_streamed_chat(client, answer):
    messages = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    *chunks, last = client.chat.completions.create(
        model=REAL_MODEL, messages=messages, temperature=0, stream=True, stream_options={"include_usage": True}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == answer.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * len(answer.tokens) + ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], len(answer.tokens))
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_chat_logprobs_are_the_same_streamed_and_not(client):
    request = {"model": REAL_MODEL, "messages": QUESTION, "seed": 3, "logprobs": True, "top_logprobs": 3}
    [whole] = client.chat.completions.create(**request, max_completion_tokens=5).choices
    _, *chunks = client.chat.completions.create(**request, max_tokens=5, stream=True)
    entries = whole.logprobs.content
    assert entries == [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == whole.message.content
    assert [len(entry.top_logprobs) for entry in entries] == [3] * 5
    assert whole.finish_reason == "length"


def test_completion_logprobs(client):
    [choice] = client.completions.create(**COUNTING, max_tokens=4, logprobs=2).choices
    logprobs, expected = choice.logprobs, counted(4)
    offsets = list(itertools.accumulate(map(len, expected.tokens[:-1]), initial=0))
    assert (choice.text, logprobs.tokens, logprobs.text_offset) == (expected.text, expected.tokens, offsets)
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs
    assert [len(top) for top in logprobs.top_logprobs] == [2] * 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_may_span_tokens(client, stream):
    expected = counted(9)
    stop = "".join(expected.tokens[5:])
    reply = client.completions.create(**COUNTING, stop=[stop, "never"], stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    text = "".join(choice.text for choice in choices)
    assert (text, choices[-1].finish_reason) == (expected.text.partition(stop)[0], "stop")


def test_sampling_fields_take_effect(client):
    def text(**fields):
        return client.completions.create(model=REAL_MODEL, prompt="Once", max_tokens=8, **fields).choices[0].text

    assert text(seed=1) == text(seed=1) != text(seed=2)
    assert text(temperature=0) == text(top_p=1e-6) == text(extra_body={"top_k": 1}) != text(seed=1, temperature=3)


def test_several_prompts_give_a_choice_each(client):
    prompts = [COUNTING["prompt"], WEEKDAYS]
    reply = client.completions.create(**COUNTING | {"prompt": prompts}, max_tokens=2)
    expected = [trained.completion(prompt, 2).text for prompt in prompts]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert reply.usage.completion_tokens == 4


def test_choices_stream_by_index_with_the_text_that_they_have_whole(client, answer):
    request = {"model": REAL_MODEL, "messages": QUESTION, "n": 3, "seed": 5, "temperature": 1.5, "max_tokens": 6}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [each for [each] in (chunk.choices for chunk in chunks) if each.index == choice.index]
        assert (own[0].delta.role, "".join(each.delta.content for each in own)) == ("assistant", choice.message.content)
        assert [each.finish_reason for each in own if each.finish_reason] == [choice.finish_reason]
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert last.usage.prompt_tokens == answer.num_prompt_tokens
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == (answer.num_prompt_tokens - 1) // 16 * 16


@pytest.mark.parametrize("stream", [False, True])
def test_the_choices_of_several_prompts_are_numbered_prompt_by_prompt(client, stream):
    fields = COUNTING | {"prompt": [COUNTING["prompt"], WEEKDAYS], "max_tokens": 2}
    reply = client.completions.create(**fields, n=2, best_of=3, stream=stream, extra_body={"use_beam_search": True})
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    texts = ["".join(choice.text for choice in choices if choice.index == index) for index in range(4)]
    assert (texts[0], len(set(texts))) == (counted(2).text, 4)
    assert texts[2].startswith(trained.completion(WEEKDAYS, 1).text)


def test_models_status_and_probes(server, client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(REAL_MODEL, 4096)]
    assert server.get("/health") == server.get("/live") == (200, {"state": "serving"})
    status = server.status()
    assert [(rank["rank"], rank["phase"]) for rank in status["ranks"]] == [(rank, "idle") for rank in range(4)]
    assert [rank["pid"] for rank in status["ranks"]] == [server.named(f"lockstep-rank{i}").pid for i in range(4)]
    assert status["engine"]["pid"] == server.named("lockstep-engine").pid
    assert server.get("/incidents/none")[0] == server.get("/nowhere")[0] == 404


def test_only_the_http_port_is_open(server):
    sockets = [each for process in server.processes() for each in process.net_connections("inet")]
    assert {each.laddr for each in sockets} == {("127.0.0.1", server.port)}


def test_the_engine_and_cpu_ranks_load_no_torch(server):
    assert not [
        each.path for process in server.processes() for each in process.memory_maps() if "libtorch" in each.path
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_aborts_the_request(server, stream):
    body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": stream}
    with contextlib.closing(server.send("POST", COMPLETIONS, body)):
        wait_for(lambda: server.status()["kv"]["used_blocks"])
    wait_for(lambda: server.status()["kv"]["used_blocks"] == server.status()["requests"]["running"] == 0, 10)


def test_an_unknown_model_is_not_found(client):
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        client.completions.create(model="gpt-4", prompt="Hi")


def test_null_neutral_and_unknown_fields_and_a_byte_order_mark_are_accepted(server):
    extra = {
        "max_tokens": 2.0,
        "stop": None,
        "seed": -1,
        "n": 1,
        "presence_penalty": 0.0,
        "logit_bias": {},
        "user": "u",
    }
    status, reply = server.request("POST", COMPLETIONS, json.dumps(COUNTING | extra).encode("utf-8-sig"))
    assert (status, reply["choices"][0]["text"]) == (200, counted(2).text)
