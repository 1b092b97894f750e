"""An engine process with a thread of its own, so that its start and its end never hold up the I/O thread."""

import threading
from collections.abc import Callable

import zmq

from engine_wire.messages.client_messages import Failure, FromEngine, ToEngine
from engine_wire.messages.launch import EngineLaunch
from engine_wire.transport.reactor import Reactor

from ..mailbox import Mailbox
from .child_watch import ProcessLoss
from .engine_process import EngineProcess

_JOIN_TIMEOUT_S = 8.0


class EngineThread:
    """`receive` is called from the given reactor: with the engine's messages, and last with its loss."""

    def __init__(
        self, reactor: Reactor, launch: EngineLaunch, receive: Callable[[FromEngine | ProcessLoss], None]
    ) -> None:
        self._reactor = reactor
        self._receive = receive
        self._is_closed = False
        self._to_engine: Mailbox[ToEngine] = Mailbox()
        self._from_engine: Mailbox[FromEngine | ProcessLoss] = Mailbox()
        self._last_user = threading.Lock()
        self._thread = threading.Thread(target=self._run, args=[launch], name="lockstep-spare", daemon=True)
        self._thread.start()
        reactor.watch(self._from_engine.fd, self._read)

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def send(self, message: ToEngine) -> None:
        if not self._is_closed:
            self._to_engine.post(message)

    def close(self) -> None:
        """Have the engine ended. `receive` hears nothing more."""
        self._is_closed = True
        self._reactor.unwatch(self._from_engine.fd)
        self._leave_mailboxes()

    def join(self) -> None:
        self._thread.join(_JOIN_TIMEOUT_S)

    def _read(self) -> None:
        for message in self._from_engine.receive():
            if not self._is_closed:
                self._receive(message)

    def _leave_mailboxes(self) -> None:
        """Both threads call this when they are done, and the second closes the descriptors."""
        if not self._last_user.acquire(blocking=False):
            self._to_engine.close()
            self._from_engine.close()

    def _run(self, launch: EngineLaunch) -> None:
        try:
            self._serve(launch)
        finally:
            self._leave_mailboxes()

    def _serve(self, launch: EngineLaunch) -> None:
        reactor = Reactor()
        try:
            engine = EngineProcess(reactor, launch, self._from_engine.post)
        except (OSError, zmq.ZMQError) as error:
            failure = Failure(f"Cannot start an engine process: {error}")
            self._from_engine.post(ProcessLoss("engine_dead", failure.message, 0.0, failure=failure))
            return

        def forward() -> None:
            for message in self._to_engine.receive():
                engine.send(message)

        try:
            reactor.watch(self._to_engine.fd, forward)
            reactor.run_until(lambda: self._is_closed or engine.loss)
            if engine.loss:
                self._from_engine.post(engine.examine())
        finally:
            engine.close()
