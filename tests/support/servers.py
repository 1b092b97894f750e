"""Real servers and processes for the tests."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import openai
import psutil

from engine_wire.options.config import DEFAULT_MODEL

ROOT = Path(__file__).resolve().parents[2]
REAL_MODEL = os.environ.get("LOCKSTEP_TEST_MODEL") or DEFAULT_MODEL
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def wait_for(condition, seconds=30, interval_s=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(interval_s)
    return value


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Launched:
    """A Python process in a session of its own, and whatever it starts."""

    def __init__(self, *arguments, env=None, cwd=None, is_healthy=False, python=sys.executable):
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        if is_healthy:  # for tests/support/sabotage
            (self.folder / "healthy").touch()
        variables = os.environ | {"XDG_STATE_HOME": str(self.folder)} | (env or {})
        with open(self.folder / "out", "w") as out, open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(
                [python, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
                env=variables,
                cwd=cwd or self.folder,
                start_new_session=True,
            )

    @property
    def out(self):
        return (self.folder / "out").read_text()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == self.process.pid and is_alive(process.pid):
                    found.append(process)
        return found

    def named(self, name):
        def find():
            with contextlib.suppress(psutil.NoSuchProcess):
                return next((each for each in self.processes() if each.name() == name), None)

        return wait_for(find, 120)

    def finish(self, seconds=120):
        """Wait until nothing is left running, and return the exit code."""
        code = self.process.wait(seconds)
        wait_for(lambda: not self.processes(), 10)
        return code

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            print(self.log)
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._scratch.cleanup()


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: Any


class Server(Launched):
    def __init__(self, model, *flags, entry=("-m", "launcher"), **settings):
        super().__init__(*entry, "--model", model, "--port", 0, *flags, **settings)
        self.model = str(model)

    @property
    def port(self):
        return int(wait_for(lambda: re.search(r"Listening on https?://127.0.0.1:(\d+)", self.log))[1])

    def ready(self):
        wait_for(lambda: self.process.poll() is not None or self.get("/health")[0] == 200, 240, interval_s=0.1)
        assert self.process.poll() is None, self.log
        return self

    def client(self, api_key="unused"):
        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=api_key, max_retries=0, timeout=60)

    def send(self, method, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(method, path, body if isinstance(body, bytes | None) else json.dumps(body))
        return connection

    def request(self, method, path, body=None):
        with contextlib.closing(self.send(method, path, body)) as connection:
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read())

    def post(self, path, **body):
        status, reply = self.request("POST", path, body)
        assert status == 200, reply
        return reply

    def events(self, path, **body):
        """Return the server-sent events of a stream, which must end with [DONE]."""
        with contextlib.closing(self.send("POST", path, body | {"stream": True})) as connection:
            *events, last = (line[6:].strip() for line in connection.getresponse() if line.startswith(b"data: "))
        assert last == b"[DONE]"
        return list(map(json.loads, events))

    def get(self, path):
        try:
            return self.request("GET", path)
        except ConnectionError:
            return 0, None

    def status(self):
        return self.get("/status")[1]

    def rank_pid(self, rank):
        return self.status()["ranks"][rank]["pid"]

    def incidents(self):
        """Return all incidents except stragglers, which a busy machine can cause."""
        return [incident for incident in self.get("/incidents")[1] if incident["kind"] != "straggler"]

    def inject(self, **fault):
        assert self.request("POST", "/faults", fault) == (200, {"armed": True})

    def exchange(self, method, path, body=None, *, source="127.0.0.1", **headers):
        """Send a request with custom headers from a chosen loopback address."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60, source_address=(source, 0))
        with contextlib.closing(connection):
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method, path, body and json.dumps(body), named)
            reply = connection.getresponse()
            is_json = reply.getheader("content-type") == "application/json"
            return Reply(reply.status, reply.headers, json.load(reply) if is_json else reply.read().decode())

    def assert_idle(self, but_for=0):
        def is_idle():
            status = self.status()
            num_requests = status["requests"]["running"] + status["requests"]["waiting"]
            return (
                status["state"] == "serving"
                and num_requests == but_for
                and (but_for or not status["kv"]["used_blocks"])
            )

        wait_for(is_idle, 10)

    def endless_stream(self):
        """Return a stream that has started and has minutes to go."""
        stream = self.client().completions.create(
            model=self.model, prompt=[5, 6], max_tokens=60_000, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        return stream


def sabotaged(how):
    """Return the environment variables for tests/support/sabotage."""
    return {"PYTHONPATH": str(ROOT / "tests/support/sabotage"), "SABOTAGE": how}
