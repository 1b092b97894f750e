"""What the engine says to the placer and to the agents. A host is known by a number that is never used again."""

from typing import Any

from msgspec import Struct

from engine_wire.messages.client_messages import Failure, Notice
from engine_wire.messages.launch import Address, Prepared
from engine_wire.messages.status import Device
from engine_wire.model.spec import ModelSpec
from engine_wire.options.config import EngineConfig
from engine_wire.system.processes import ProcessState
from engine_wire.transport.channel import Keys


class PlacerLaunch(Struct, frozen=True):
    engine_address: str
    files: tuple[str, ...]  # that must be the same on every host
    interface: str | None


class Node(Struct, frozen=True):
    ray_id: str
    name: str
    ray_address: Address


class Joined(Struct, frozen=True, tag=True):
    own_ip: str
    num_gpus: int


class Survey(Struct, frozen=True, tag=True):
    device_slot: dict[str, int]  # the resources of one, by Ray's names
    shunned: list[Node]


class Vacancies(Struct, frozen=True, tag=True):
    """The free seats of the nodes that answer."""

    device_slots: list[tuple[Node, int]]


class Hire(Struct, frozen=True, tag=True):
    host: int
    node: Node
    resources: dict[str, int]


class Hired(Struct, frozen=True, tag=True):
    host: int
    public_key: bytes  # its secret one never leaves it


class Declined(Struct, frozen=True, tag=True):
    host: int
    reason: str


class Introduction(Struct, frozen=True, tag=True):
    """An actor starts its agent with this, once the engine admits its key."""

    host: int
    agents_address: str
    agents_key: bytes
    ranks_address: str
    ranks_key: bytes
    lease_s: float  # after so long without a word from the engine, the agent ends


class Release(Struct, frozen=True, tag=True):
    host: int


ToPlacer = Survey | Hire | Introduction | Release
FromPlacer = Joined | Vacancies | Hired | Declined | Failure


class AgentLaunch(Struct, frozen=True):
    introduction: Introduction
    ip: str
    interface: str
    public_key: bytes
    secret_key: bytes

    def keys_for(self, listener_key: bytes) -> Keys:
        return Keys(listener_key, self.public_key, self.secret_key)


class Hello(Struct, frozen=True, tag=True):
    door: Address  # to knock at


class Look(Struct, frozen=True, tag=True):
    """Sent in each tick, and answered at once by a Sight. The two are the heartbeats."""

    tick: int


class RankSnapshot(Struct, frozen=True, array_like=True):
    progress_slot: bytes | None
    process: ProcessState


class HostSnapshot(Struct, frozen=True, tag=True):
    tick: int = -1
    epoch: int = -1  # of these ranks
    ranks: dict[int, RankSnapshot] = {}
    clock_ns: int = 0
    free_bytes: int = 0


class Inspect(Struct, frozen=True, tag=True):
    number: int
    may_wake: bool
    doors: dict[int, Address]  # of other hosts


class Inspected(Struct, frozen=True, tag=True):
    number: int
    stacks: dict[int, str]
    flight_records: dict[int, Any]
    unreachable: list[int]


class Prepare(Struct, frozen=True, tag=True):
    """Answered by Prepared. If it equals the last, the fork server stays."""

    config: EngineConfig
    spec: ModelSpec
    device: Device
    num_threads: int
    device_slots: dict[int, int]  # by rank


class Start(Struct, frozen=True, tag=True):
    epoch: int
    reload: bool
    weights_digest: str  # if the ranks will read the weight files
    rendezvous: Address | None  # the host of rank 0 opens it


class Started(Struct, frozen=True, tag=True):
    rendezvous: Address


class Store(Struct, frozen=True, tag=True):
    """A piece of the client's file of adapters."""

    position: int
    data: bytes
    forgotten: list[tuple[int, int]]  # the offset and length of each that may go


class StoreTokenizer(Struct, frozen=True, tag=True):
    """The next piece of the client's tokenizer."""

    data: bytes
    is_last: bool


class Stored(Struct, frozen=True, tag=True):
    pass


class Dismissed(Struct, frozen=True, tag=True):
    pass


Order = Prepare | Start | Store | StoreTokenizer  # one at a time, each answered by its Receipt or by a Failure
Receipt = Prepared | Started | Stored
ToAgent = Order | Look | Inspect | Dismissed
FromAgent = tuple[int, Receipt | Hello | HostSnapshot | Inspected | Notice | Failure]
