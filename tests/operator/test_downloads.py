"""What the launcher prints while it downloads a model, from a stand-in for the Hub on loopback."""

import hashlib
import json
import re
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.marks import slow
from tests.support.servers import Launched, wait_for

COMMIT = "1" * 40
SERVE, GENERATE = ["serve", "--port", 0], ["generate", "a", "--max-tokens", 1]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Weights of some 24 MB, since huggingface_hub writes 10 MiB at a time."""
    folder = write_checkpoint(tmp_path_factory.mktemp("remote"), vocab_size=50_001, hidden_size=60)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(files):
    """Yield a mock Hub's URL and an event. The last byte of the weights is held back until the event is set."""
    may_finish = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            if "/tree/" in self.path:
                listing = [{"type": "file", "path": each, "size": len(files[each]), "oid": each} for each in files]
                data = json.dumps(listing).encode()
            elif self.path.startswith("/api/"):
                siblings = [{"rfilename": each} for each in files]
                data = json.dumps({"id": "some/model", "sha": COMMIT, "siblings": siblings}).encode()
            else:
                data = files[name]
            self.send_response(200)
            self.send_header("Content-Length", len(data))
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("X-HF-Warning", "unauthenticated; Set a token.")
            self.end_headers()
            return data

        def do_GET(self):
            data = self.do_HEAD()
            self.wfile.write(data[:-1])
            if self.path.endswith(".safetensors"):
                may_finish.wait()
            self.wfile.write(data[-1:])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", may_finish
        may_finish.set()
        server.shutdown()


def downloading(command, url, cache):
    env = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
    env |= {"HF_HUB_DOWNLOAD_TIMEOUT": "120", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    flags = ["--model", "some/model", "--chat-template", "{{ messages[0].content }}", "--log-format", "json"]
    return Launched("-m", "launcher", *command, *flags, env=env)


@pytest.mark.parametrize("command", [SERVE, *slow(GENERATE)], ids=lambda c: c[0])
def test_a_download_shows_its_progress_in_log_lines_and_prints_nothing_else(hub, tmp_path, command):
    url, may_finish = hub
    with downloading(command, url, tmp_path) as run:
        wait_for(lambda: re.search(r"Downloaded [1-9]\d MB of this file so far", run.log), 60)
        may_finish.set()
        wait_for(lambda: "Ready for epoch 0" in run.log, 240)
        messages = [json.loads(line)["message"] for line in run.log.splitlines()]
    assert "Downloading model.safetensors of some/model" in messages
    assert sum("Set a token." in message for message in messages) == 1


@pytest.mark.parametrize(
    ("command", "number", "exit_code"),
    [(SERVE, signal.SIGTERM, 0), *slow((GENERATE, signal.SIGINT, 130))],
    ids=["term", "int"],
)
def test_a_signal_stops_the_launcher_in_the_middle_of_a_download(hub, tmp_path, command, number, exit_code):
    with downloading(command, hub[0], tmp_path) as run:
        wait_for(lambda: "Downloading model.safetensors" in run.log, 60)
        wait_for(lambda: any(path.stat().st_size for path in tmp_path.glob("*/blobs/*.incomplete")))
        run.process.send_signal(number)
        assert run.finish(15) == exit_code
