"""The same conversations through each client library, against one server whose model recites the scripts below."""

import importlib
from typing import Literal, NamedTuple

import pydantic
import pytest

from tests.clients.drivers import INSTRUCTIONS, MODEL
from tests.support.scripted import Script, write_scripted_checkpoint
from tests.support.servers import Server

pytestmark = [
    pytest.mark.slow,
    # pydantic warns about litellm's own code.
    pytest.mark.filterwarnings("ignore:(Pydantic serializer warnings|Items .* on TypedDict class):UserWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:litellm"),
]

CONTEXT = 4096
GREET, DESCRIBE, COMPARE = "Say hello.", "Describe the capital of France.", "Is Paris warmer than Tromsø?"
TEMPERATURES = {"Paris": "18 °C", "Tromsø": "-3 °C"}
OPEN_CALL, CLOSE_CALL = '\n<tool_call>\n{"name": "get_temperature", "arguments": {"city": "', '"}}\n</tool_call>'
CALLS_AND_RESULTS = [
    f"Let me look.{OPEN_CALL}Paris{CLOSE_CALL}{OPEN_CALL}Tromsø{CLOSE_CALL}<|im_end|>",
    *TEMPERATURES.values(),
]

GREETING = Script([INSTRUCTIONS, GREET], ["Hello", ",\n", '"wörld"', " 🌍"])
DESCRIPTION = Script(
    [INSTRUCTIONS, DESCRIBE], ["<think>", "That is", " Paris.", "</think>", "It lies", " on the Seine."]
)
# Under a strict tool's grammar, only a token that spans a fixed text can replace that text's usual tokens.
CALLS = Script(
    [INSTRUCTIONS, COMPARE, "Tell how warm a city is."],
    [
        "<th",
        "ink>I need",
        " both.</th",
        "ink>",
        "Let me",
        f" look.{OPEN_CALL}Pa",
        f"ris{CLOSE_CALL}{OPEN_CALL}Trom",
        f"sø{CLOSE_CALL}",
    ],
)
ANSWER = Script([COMPARE, *CALLS_AND_RESULTS], ["Yes,", " by 21 degrees."])
ANSWER_AFTER_THOUGHT = Script([*ANSWER.phrases, "<think>I need both.</think>Let me"], ["As I thought,", " it is."])
SCRIPTS = [ANSWER_AFTER_THOUGHT, ANSWER, CALLS, DESCRIPTION, GREETING]


class Client(NamedTuple):
    driver: str  # a module of tests/clients/drivers, and a class in it
    settings: dict = {}  # noqa: RUF012
    shows_thoughts: bool = True
    shows_streamed_thoughts: bool = True
    returns_thoughts: bool = True  # with the results of the calls that followed them
    streams_usage: bool = True


CLIENTS = {
    "openai-chat": Client("openai.Chat"),
    "openai-responses": Client("openai.Responses"),
    "anthropic": Client("anthropic.Messages"),
    "agents": Client("agents.Agents"),
    "pydantic-chat": Client("pydantic_ai.PydanticAI", {"provider": "openai-chat"}),
    "pydantic-responses": Client("pydantic_ai.PydanticAI", {"provider": "openai"}),
    "pydantic-anthropic": Client("pydantic_ai.PydanticAI", {"provider": "anthropic"}),
    # LangChain reads only what OpenAI's own models send, and asks only OpenAI's own address for a stream's usage.
    "langchain-chat": Client(
        "langchain.LangChain", {"provider": "openai"}, shows_thoughts=False, returns_thoughts=False, streams_usage=False
    ),
    "langchain-responses": Client(
        "langchain.LangChain", {"provider": "openai", "use_responses_api": True}, shows_streamed_thoughts=False
    ),
    "langchain-anthropic": Client("langchain.LangChain", {"provider": "anthropic"}),
    "litellm-openai": Client("litellm.Completion", {"provider": "openai"}),
    "litellm-responses": Client("litellm.Responses", {"provider": "openai"}),
    # This sends litellm's chat calls to /v1/responses, and shows only a thought's summary.
    "litellm-bridge": Client("litellm.Completion", {"provider": "openai/responses"}, shows_thoughts=False),
    "litellm-vllm": Client("litellm.Completion", {"provider": "hosted_vllm"}),
    "litellm-anthropic": Client("litellm.Completion", {"provider": "anthropic"}),
}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Country(pydantic.BaseModel):
    name: Literal["France"]


class City(pydantic.BaseModel):
    """Has one valid value, which the model writes only if the server enforces the schema."""

    name: Literal["Paris"]
    country: Country


@pytest.fixture(scope="module")
def api_key():
    return "key-of-the-test"


@pytest.fixture(scope="module")
def server(tmp_path_factory, api_key):
    model = write_scripted_checkpoint(tmp_path_factory.mktemp("scripted"), SCRIPTS, CONTEXT)
    with Server(model, "--served-model-name", MODEL, "--api-key", api_key) as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture(params=CLIENTS)
def client(request):
    return CLIENTS[request.param]


@pytest.fixture
def driver(client):
    """Import it late: these libraries read the environment as they load, take seconds, and are not in the quick run."""
    module, name = client.driver.split(".")
    return getattr(importlib.import_module(f"tests.clients.drivers.{module}"), name)(**client.settings)


def test_a_reply(driver):
    reply = driver.ask(GREET)
    assert (reply.text, reply.thought, reply.output_tokens) == (GREETING.text, "", len(GREETING.tokens) + 1)


def test_a_stream(client, driver):
    reply = driver.ask(GREET, stream=True)
    assert "".join(reply.deltas) == reply.text == GREETING.text
    assert reply.output_tokens == (len(GREETING.tokens) + 1 if client.streams_usage else None)


@both_ways
@pytest.mark.parametrize("think", [False, True], ids=["default", "thinking"])
def test_a_tool_loop_runs_to_its_end(client, driver, stream, think):
    asked = []

    def get_temperature(city: str) -> str:
        """Tell how warm a city is."""
        asked.append(city)
        return TEMPERATURES[city]

    reply = driver.ask(COMPARE, [get_temperature], stream, think)
    assert sorted(asked) == list(TEMPERATURES)
    assert reply.text == (ANSWER_AFTER_THOUGHT if client.returns_thoughts else ANSWER).text
    assert "".join(reply.deltas) == (f"Let me look.{reply.text}" if stream else "")


def test_structured_output(driver):
    assert driver.extract(DESCRIBE, City) == City(name="Paris", country=Country(name="France"))


@both_ways
def test_a_thought_is_kept_apart_from_the_answer(client, driver, stream):
    reply = driver.ask(DESCRIBE, stream=stream, think=True)
    assert reply.text == "It lies on the Seine."
    is_shown = client.shows_thoughts and (client.shows_streamed_thoughts or not stream)
    assert reply.thought == ("That is Paris." if is_shown else "")


@both_ways
def test_a_prompt_that_is_too_long_is_recognised(driver, stream):
    with pytest.raises(Exception, check=driver.is_too_long):  # noqa: B017
        driver.ask("word " * CONTEXT, stream=stream)
