"""The fields beyond OpenAI's, and input as clients really send it."""

import json

import pytest

from tests.support.marks import slow
from tests.support.servers import CHAT, COMPLETIONS, wait_for

COUNTING = {"prompt": "1, 2, 3, 4, 5, 6, 7,", "temperature": 0, "max_tokens": 8}
LOOP = {"prompt": " red green blue" * 12, "temperature": 0, "max_tokens": 3}
START, END, APPLE, COMMA = 1, 2, 11977, 28


def choice_of(server, **body):
    """Return the text, finish reason and stop reason, which must be the same when streamed."""
    [whole] = server.post(COMPLETIONS, **body)["choices"]
    parts = [event["choices"][0] for event in server.events(COMPLETIONS, **body)]
    assert whole == parts[-1] | {"text": "".join(part["text"] for part in parts)}
    return whole["text"], whole["finish_reason"], whole["stop_reason"]


def text_of(server, **body):
    return server.post(COMPLETIONS, **body)["choices"][0]["text"]


ENDINGS = [
    ({"stop": ", 9"}, (" 8", "stop", ", 9")),
    ({"stop": '[", 9"]', "include_stop_str_in_output": True}, (" 8, 9", "stop", ", 9")),
    ({"stop_token_ids": [float(COMMA)]}, (" 8", "stop", COMMA)),
    ({"stop_token_ids": f"[{COMMA}]", "include_stop_str_in_output": True}, (" 8,", "stop", COMMA)),
    ({"stop": ",", "min_tokens": 3}, (" 8, 9", "stop", ",")),
    ({"logit_bias": {END: 100}, "min_tokens": 2}, (" 8", "stop", None)),
    ({"logit_bias": [[END, 100]], "ignore_eos": True}, ("", "length", None)),
    ({"logit_bias": {END: 100}, "ban_eos_token": True, "max_tokens": 2}, (" 8", "length", None)),
    ({"logit_bias": {APPLE: 100}, "stop": "le app"}, (" app", "stop", "le app")),
]


@pytest.mark.parametrize(("fields", "expected"), ENDINGS, ids=[str(each[0]) for each in ENDINGS])
def test_endings(server, fields, expected):
    assert choice_of(server, **COUNTING | fields) == expected


def test_special_tokens_can_be_shown_spaced_and_stopped_at(server):
    body = COUNTING | {"logit_bias": {START: 100}, "max_tokens": 2, "skip_special_tokens": False}
    assert choice_of(server, **body)[0] == "<|im_start|> <|im_start|>"
    assert choice_of(server, **body, spaces_between_special_tokens=False)[0] == "<|im_start|><|im_start|>"
    assert choice_of(server, **body, stop="> <") == ("<|im_start|", "stop", "> <")


@pytest.mark.parametrize(
    "name", ["max_tokens", *slow("max_completion_tokens", "max_new_tokens", "n_predict", "num_predict")]
)
def test_a_limit_of_minus_one_is_no_limit(server, name):
    body = {name: -1, "guided_choice": [text := " apple" * 20]}
    assert text_of(server, prompt="a", **body) == text
    [choice] = server.post(CHAT, messages=[{"role": "user", "content": "Hi"}], **body)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")


def test_no_limit_gives_way_to_a_limit_under_another_name(server):
    for limits in ({"max_tokens": 2, "n_predict": -1}, {"max_tokens": -1, "n_predict": 2}):
        assert server.post(COMPLETIONS, prompt="a", ignore_eos=True, **limits)["usage"]["completion_tokens"] == 2


def test_a_stop_string_may_look_like_a_list_with_a_huge_number(server):
    assert choice_of(server, prompt="a", guided_choice=["x[1e999]y"], stop="[1e999]") == ("x", "stop", "[1e999]")


def test_a_prompt_can_be_cut_to_its_end(server):
    body = {"prompt": " pear" * 90_000 + " one two", "max_tokens": 0, "echo": True, "truncate_prompt_tokens": 2}
    assert text_of(server, **body) == " one two"
    fitted = body | {"truncate_prompt_tokens": -1, "max_tokens": 4093, "logit_bias": {END: 100}}
    assert text_of(server, **fitted) == " pear one two"


@pytest.mark.parametrize(
    "fields",
    [{"dry_multiplier": 0.8}, {"no_repeat_ngram_size": 3}, {"rep_pen": 50}, {"banned_strings": ["blue red"]}],
    ids=str,
)
def test_each_sampler_against_repetition_breaks_a_loop(server, fields):
    assert text_of(server, **LOOP) == " red green blue"
    assert not text_of(server, **LOOP | fields).startswith(" red")


def test_dry_stops_at_any_token_that_holds_a_breaker(server):
    assert text_of(server, **LOOP, dry_multiplier=0.8, dry_sequence_breakers='["ree"]').startswith(" red")
    assert text_of(server, **LOOP, dry_multiplier=0.8, dry_penalty_last_n=4) == " red green blue"


PANEL = {
    "max_tokens": 6,
    "max_new_tokens": 6,
    "n_predict": 6,
    "seed": 4,
    "sampler_seed": 4,
    "temperature": 1.5,
    "top_p": 0.9,
    "top_k": 0,
    "top_a": 0,
    "min_p": 0.02,
    "typical_p": 1,
    "typical": 1,
    "tfs": 1,
    "nsigma": 0,
    "repetition_penalty": 1.1,
    "rep_pen": 1.1,
    "rep_pen_range": 0,
    "repeat_last_n": 0,
    "rep_pen_slope": 1,
    "dry_multiplier": 0,
    "dry_base": 0,
    "dry_sequence_breakers": '["\\n", ":"]',
    "dry_penalty_last_n": 0,
    "smoothing_factor": 0,
    "smoothing_curve": -4,
    "mirostat_mode": 0,
    "mirostat": 0,
    "mirostat_tau": -1,
    "stop": ["\nGuest:", ""],
    "stopping_strings": ["\nGuest:"],
    "custom_token_bans": "",
    "banned_strings": [],
    "guidance_scale": 1,
    "negative_prompt": "",
    "num_beams": 1,
    "do_sample": True,
    "min_keep": 0,
    "min_length": 0,
    "adaptive_target": -0.01,
    "adaptive_decay": 0.9,
    "add_bos_token": True,
    "ban_eos_token": False,
    "grammar_string": "",
    "truncation_length": 8192,
    "api_type": "ooba",
    "include_reasoning": True,
    "temperature_last": True,
    "sampler_priority": [
        *("repetition_penalty", "presence_penalty", "dry", "temperature", "dynamic_temperature", "quadratic_sampling"),
        *("top_n_sigma", "top_k", "top_p", "min_p", "adaptive_p", "mirostat", "xtc", "no_repeat_ngram"),
    ],
}
PLAIN = {"max_tokens": 6, "seed": 4, "temperature": 1.5, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.1}


@pytest.mark.slow
def test_sillytaverns_whole_panel_means_what_its_few_active_settings_mean(server):
    def texts(fields):
        return [choice["text"] for choice in server.post(COMPLETIONS, prompt="Keeper:", n=4, **fields)["choices"]]

    assert texts(PANEL) == texts(PLAIN | {"temperature_last": True}) != texts(PLAIN)
    assert (
        texts(PANEL | {"custom_token_bans": "339,198"})
        == texts(PANEL | {"custom_token_bans": [339, 198]})
        != texts(PANEL)
    )
    bounds = {"dynamic_temperature": True, "dynatemp_low": 3, "dynatemp_high": 5}
    assert texts(PLAIN | bounds) == texts(PLAIN | {"temperature": 4, "dynatemp_range": 1}) != texts(PLAIN)


def test_an_unknown_field_is_logged_once_and_as_text(server):
    for name in ("forged\nline \x1b[2J", "forged\nline \x1b[2J", "the_last"):
        server.post(COMPLETIONS, **{"prompt": "a", "max_tokens": 0, name: 1})
    wait_for(lambda: "the_last" in server.log)
    assert (server.log.count("forged"), server.log.count(r"'forged\nline \x1b[2J'")) == (1, 1)


def test_tokenize_and_detokenize(server):
    reply = server.post("/tokenize", prompt=" apple 漢", return_token_strs=True)
    assert (reply["tokens"][0], reply["token_strs"][0], reply["max_model_len"]) == (APPLE, "Ġapple", 4096)
    assert server.post("/detokenize", tokens=[START, *reply["tokens"]]) == {"prompt": "<|im_start|> apple 漢"}
    assert server.post("/v1/tokenize", prompt=" apple" * 70_000)["count"] == 70_000


def test_a_final_message_can_be_continued_and_echoed(server):
    messages = [{"role": "developer", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3,"}]
    body = {"messages": messages, "continue_final_message": True}
    prompt = server.post("/detokenize", tokens=server.post("/tokenize", **body)["tokens"])["prompt"]
    assert prompt == "<|im_start|>system\nCount.<|im_end|>\n<|im_start|>assistant\n1, 2, 3,"
    [choice] = server.post(CHAT, **body, echo=True, max_tokens=2, temperature=0)["choices"]
    assert choice["message"]["content"] == "1, 2, 3, 4"


def test_usage_can_come_with_every_chunk(server):
    events = server.events(
        COMPLETIONS, **COUNTING, stream_options={"continuous_usage_stats": True, "include_usage": None}
    )
    assert [event["usage"]["completion_tokens"] for event in events] == list(range(1, 9))


def test_half_a_character_is_valid_json_with_its_bytes_in_the_logprobs(server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "logit_bias": json.dumps({155: 100}), "max_tokens": 2}
    [choice] = server.post(CHAT, **body, logprobs=True)["choices"]
    assert choice["message"]["content"] == "\ufffd\ufffd"
    assert [len(entry["bytes"]) for entry in choice["logprobs"]["content"]] == [1, 1]
