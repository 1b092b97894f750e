"""Some seats of one node as the engine knows them, from the request to Ray until they are lost or let go."""

import contextlib
import itertools
from collections import OrderedDict
from concurrent.futures import Future

from engine_proc.core.faults.hosts import HostLoss, Reply, diagnose_silence
from engine_proc.executor.ray.messages import (
    Dismissed,
    FromAgent,
    HostSnapshot,
    Inspect,
    Inspected,
    Look,
    Node,
    Order,
    Receipt,
    ToAgent,
)
from engine_proc.executor.ray.tcp_probe import TcpProbe
from engine_wire.messages.launch import Address
from engine_wire.transport.channel import Listener, PeerGoneError
from engine_wire.transport.reactor import Reactor

_SUSPECT_S = 0.3
_KNOCK_TICKS = 10
_HIRE_TIMEOUT_S = 30.0  # for a new actor's imports and fingerprint, perhaps from a network disk
_HELLO_TIMEOUT_S = 10.0


class Host:
    def __init__(
        self,
        reactor: Reactor,
        channel: Listener[ToAgent, FromAgent],
        number: int,
        node: Node,
        num_device_slots: int,
        timeout_s: float,
    ) -> None:
        self.number, self.node, self.name = number, node, node.name
        self.device_slots = list(range(num_device_slots))
        self.public_key = b""
        self.door: Address | None = None
        self.is_ready = False  # it has shown that it reaches the other hosts
        self.loss: HostLoss | None = None
        self.snapshot = HostSnapshot()
        self.receipt: Receipt | None = None
        self.adapters: OrderedDict[int, int] = OrderedDict()  # lengths by offset, the least recently used first
        self.has_tokenizer = False
        self._reactor = reactor
        self._channel = channel
        self._timeout_s = timeout_s
        self._peer: bytes | None = None
        self._heard_at = reactor.ticks
        self._knocks: list[TcpProbe] = []
        self._inspections: dict[int, Future[Inspected]] = {}
        self._numbers = itertools.count()

    def order(self, order: Order) -> None:
        """A receipt follows, or its loss."""
        self.receipt = None
        self._send(order)

    def inspect(self, doors: dict[int, Address], *, may_wake: bool) -> Future[Inspected]:
        """The answer comes unless it is lost."""
        answer = self._inspections[number := next(self._numbers)] = Future[Inspected]()
        self._send(Inspect(number, may_wake, doors))
        return answer

    def take_inspection(self, answer: Inspected) -> None:
        self._inspections.pop(answer.number).set_result(answer)

    def hear(self, peer: bytes | None = None) -> None:
        """Any word of it: from its agent, which is that `peer`, or from Ray."""
        self._peer, self._heard_at = peer, self._reactor.ticks
        self._stop_knocking()

    def refuse(self, reason: str) -> None:
        self.loss = self.loss or HostLoss("rank_error", f"Host {self.name} cannot be used: {reason.rstrip('.')}.")

    def tick(self) -> None:
        if self.loss:
            return
        silence_s = round(self._reactor.seconds_since(self._heard_at), 3)
        self._send(Look(self._reactor.ticks))
        if self._knocks and self.door:
            at_node, at_agent = (knock.reply for knock in self._knocks)
            self.loss = diagnose_silence(self.name, at_agent, at_node, silence_s, self._timeout_s)
        elif self._knocks:
            self._judge_hiring(self._knocks[0].reply, silence_s)
        is_due = self._reactor.ticks % _KNOCK_TICKS == 0 and all(knock.reply == "open" for knock in self._knocks)
        if silence_s >= _SUSPECT_S and (is_due or not self._knocks):
            self._stop_knocking()
            self._knocks = [TcpProbe(address) for address in (self.node.ray_address, self.door) if address]

    def dismiss(self) -> None:
        """An agent behind a broken link reads this as soon as that is mended."""
        self._send(Dismissed())
        self._stop_knocking()

    def _judge_hiring(self, at_node: Reply, silence_s: float) -> None:
        if at_node == "closed" or (at_node == "silent" and silence_s >= self._timeout_s):
            self.refuse("its Ray node has stopped answering")
        elif silence_s >= (_HELLO_TIMEOUT_S if self.public_key else _HIRE_TIMEOUT_S):
            culprit = f"no agent dialled {self._channel.address}" if self.public_key else "Ray started no actor"
            self.refuse(f"{culprit} within {silence_s:.0f} s")

    def _stop_knocking(self) -> None:
        while self._knocks:
            self._knocks.pop().close()

    def _send(self, message: ToAgent) -> None:
        if self._peer:
            with contextlib.suppress(PeerGoneError):  # its silence will show
                self._channel.send(self._peer, message)
