"""The server's lifecycle: bind, start, serve, drain and exit, while lost children are replaced."""

import math
import signal
import socket
import subprocess
from collections.abc import Callable

from msgspec.structs import replace

from engine_wire.messages.status import ProcessStatus, Status
from engine_wire.system.processes import importing, spawn
from engine_wire.transport.reactor import Reactor

from ..background import shorten_gil_turns, start_thread
from ..mailbox import Mailbox
from ..models.hub import close_hub_session
from ..supervisor.child_watch import Role
from ..supervisor.supervisor import Supervisor
from ..telemetry.log import log, log_queue
from .access_log import AccessLog
from .children import Child
from .config import ServerConfig
from .heartbeat import ChildFiles
from .input_server_link import InputServerLink
from .listener import bind, raise_descriptor_limit, url_of
from .messages import HttpLaunch
from .options import check_options
from .reports import Reports
from .service import HttpService
from .span_link import SpanLink
from .tls import read_pem

_HTTP = Role("The HTTP process", "http_dead", "http_hung", silence_s=2.5, stopped_s=0.8)
_INPUTS = Role("The input server", "http_dead", "http_hung", silence_s=2.5, stopped_s=0.8, start_s=300)
_EXIT_TIMEOUT_S = 3.0


def serve(supervisor: Supervisor, config: ServerConfig) -> None:
    """Serve until SIGTERM or SIGINT, then drain; a second signal stops at once. Raise if the server fails for good."""
    check_options(config, supervisor.config)
    tls_pem = read_pem(config)
    raise_descriptor_limit(config.api_server_count + supervisor.config.tp)
    shorten_gil_turns()
    log_queue.may_block_main_thread = False
    with bind(config) as listener:
        server = _Server(supervisor, config, tls_pem, listener)
        try:
            server.run()
        finally:
            server.close()


class _Server:
    def __init__(
        self, supervisor: Supervisor, config: ServerConfig, tls_pem: str | None, listener: socket.socket
    ) -> None:
        self._supervisor = supervisor
        self._config = config
        self._model_names = config.model_names(supervisor.config)
        self._tls_pem = tls_pem
        self._listener = listener
        self._reactor = Reactor()
        self._mailbox: Mailbox[Callable[[], object]] = Mailbox()  # the service runs what is posted
        self._inputs = InputServerLink(supervisor.config, config, lambda: self._mailbox.post(self._start_input_server))
        reports = Reports(supervisor, self._model_names, self._snapshot)
        endpoint = config.otlp_traces_endpoint
        self._spans = SpanLink(self._reactor, endpoint, self._model_names[0]) if endpoint else None
        access_log = AccessLog(supervisor.telemetry.instruments, self._spans.export if self._spans else None)
        self._service = HttpService(
            self._reactor, self._mailbox, supervisor, reports, access_log, lambda: self._inputs.token_table
        )
        self._http: list[Child] = []
        self._input_server: Child | None = None
        self._num_signals = 0

    def run(self) -> None:
        supervisor, config, url = self._supervisor, self._config, url_of(self._listener, self._config)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        log.info("Listening on %s; /health turns 200 when the model is loaded", url)
        if config.api_key:
            log.info("Requests need an API key")
        for _ in range(config.api_server_count):
            self._http.append(Child(self._reactor, supervisor, _HTTP, self._spawn_http, self._service.forget))

        started = start_thread(lambda: supervisor.start(self._inputs))
        started.add_done_callback(lambda _: self._mailbox.wake())
        with importing():
            self._supervise_until(lambda: self._num_signals or started.done())
        if not started.done():
            return
        started.result()
        close_hub_session()
        log.info("Serving %s at %s/v1", ", ".join(self._model_names), url + config.path_prefix)
        self._supervise_until(lambda: self._num_signals or supervisor.ended.done())
        if not supervisor.ended.done():
            self._drain()
        if supervisor.state == "failed":
            raise supervisor.ended.result()

    def close(self) -> None:
        """End the engine, which fails the unfinished requests, and let the HTTP processes tell their callers."""
        try:
            self._supervisor.close()
            asked = self._service.ask_to_exit()
            exiting = [child for child in self._http if child.pid in asked]
            self._reactor.poll_until(lambda: all(child.has_exited for child in exiting), _EXIT_TIMEOUT_S)
            self._service.close()
            if self._spans:
                self._spans.close()
        finally:
            for child in self._children:
                child.close()

    @property
    def _children(self) -> list[Child]:
        return [*self._http, self._input_server] if self._input_server else self._http

    def _drain(self) -> None:
        supervisor, timeout_s = self._supervisor, self._config.drain_timeout
        supervisor.stop_admitting()
        self._service.flush()
        log.info("Draining for up to %g s; signal again to stop at once", timeout_s)
        self._supervise_until(
            lambda: self._num_signals > 1 or self._service.is_drained or supervisor.ended.done(), timeout_s
        )

    def _supervise_until(self, done: Callable[[], object], timeout_s: float = math.inf) -> None:
        reactor, start = self._reactor, self._reactor.ticks
        while not done() and (left_s := timeout_s - reactor.seconds_since(start)) > 0:
            reactor.run_until(lambda: done() or any(child.loss for child in self._children), left_s)
            for child in self._children:
                if child.loss:
                    child.replace()

    def _on_signal(self, *_: object) -> None:
        self._num_signals += 1
        self._mailbox.wake()

    def _spawn_http(self, files: ChildFiles) -> subprocess.Popen[bytes]:
        sockets = self._listener.fileno(), self._inputs.socket.fileno()
        launch = HttpLaunch(
            self._supervisor.config, self._config, files, self._service.address, *sockets, self._tls_pem
        )
        process = spawn("client.http", launch, fds=[*sockets, files.heartbeat_fd, files.stack_file])
        self._service.pids.add(process.pid)
        return process

    def _start_input_server(self) -> None:
        self._input_server = Child(self._reactor, self._supervisor, _INPUTS, self._inputs.spawn)

    def _snapshot(self) -> Status:
        http = tuple(ProcessStatus(child.pid) for child in self._http)
        input_server = ProcessStatus(self._input_server.pid if self._input_server else None)
        return replace(self._supervisor.snapshot(), http=http, input_server=input_server)
