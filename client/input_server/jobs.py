"""The jobs of an input worker, and their results. Large values follow a message as attachments: see frames.py."""

from typing import Literal

from msgspec import Struct

from engine_wire.messages.client_messages import Setup
from engine_wire.model.spec import ModelSpec
from engine_wire.options.config import EngineConfig
from engine_wire.text.token_table import TokenTable

from ..http.apis.plan import ResponsePlan
from ..inputs.capacity import Capacity
from ..server.config import ServerConfig
from ..server.heartbeat import ChildFiles
from ..server.messages import ErrorMessage

MAX_JOB_BYTES = 2**31  # of memory
MAX_UNKNOWN_FIELDS = 256

Route = Literal[
    "completions", "chat", "responses", "messages", "count-responses", "count-messages", "tokenize", "detokenize"
]


class InputLaunch(Struct, frozen=True):
    engine: EngineConfig
    server: ServerConfig
    spec: ModelSpec
    files: ChildFiles
    socket_fd: int  # on which connections to new workers arrive
    settings: bytes  # a pickled InputSettings
    tokenizer: bytes | None = None  # as the first input server pickled it, so that a replacement needs no file


class Parse(Struct, frozen=True, tag="parse"):
    """Process a request. The attachments are its body, and then a file for each of `fetched`."""

    route: Route
    capacity: Capacity
    adapters: tuple[str, ...]
    must_count: bool = False  # the queue is full, so count the prompts before any work on them
    fetched: dict[str, str | None] = {}  # by URL, why the download failed, if it did


class Describe(Struct, frozen=True, tag="describe"):
    """The result is Described."""


class BuildCanaries(Struct, frozen=True, tag="canaries"):
    """The result is the engine's Setup."""

    capacity: Capacity


class Started(Struct, frozen=True):
    """A worker's first message."""

    pid: int


class Prepared(Struct, frozen=True, tag="prepared"):
    """A call that can be submitted. The attachment is its list of Request."""

    plan: ResponsePlan
    num_bytes: int  # the memory that the requests take when decoded
    unknown_fields: list[str]


class Computed(Struct, frozen=True, tag="computed"):
    """The attachment is the response's body."""


class NeedsRoom(Struct, frozen=True, tag="needs-room"):
    """Send the job again if the queue would take a call of this size."""

    num_requests: int


class NeedsFiles(Struct, frozen=True, tag="needs-files"):
    """Download these images and send the job again. A slow host must not hold a worker."""

    urls: list[str]


class Described(Struct, frozen=True, tag="described"):
    table: TokenTable
    serialized: bytes  # the tokenizer for llguidance
    pickled: bytes


Job = Parse | Describe | BuildCanaries
Result = Prepared | Computed | NeedsRoom | NeedsFiles | Described | Setup | ErrorMessage


class Reply(Struct, frozen=True):
    result: Result
    is_last: bool = False  # the worker exits, to give memory back
    traceback: str = ""  # of a bug, for the log
