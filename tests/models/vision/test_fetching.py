"""Images are fetched only from listed hosts, and within limits. Every host here is the test's own."""

import contextlib
import http.server
import threading
import time

import pytest

from client import Engine, InvalidRequestError, StartupError
from client.inputs.images import fetching
from client.inputs.images.decoding import ImageError
from client.inputs.images.fetching import Fetcher
from tests.support.parity import sampled
from tests.support.vision_checkpoints import asking, data_url, picture, saved

FILE = saved(picture(20, 20))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        route, _, rest = self.path[1:].partition("/")
        self.send_response({"to": 302, "hops": 302, "missing": 404}.get(route, 200))
        if route in ("to", "hops"):
            self.send_header("location", rest if route == "to" else f"/hops/{rest[1:]}" if rest else "/a.png")
        self.end_headers()
        with contextlib.suppress(OSError):
            while route in ("endless", "dripping"):
                self.wfile.write(b"a" * (2**16 if route == "endless" else 1))
                time.sleep(0.01 * (route == "dripping"))
            self.wfile.write(FILE)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hosting():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.name = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def host():
    with hosting() as server:
        yield server


def test_a_listed_host_gives_the_answer_of_the_same_file_as_a_data_url(models, host):
    with Engine(models["mllama"], allowed_media_domains=[host.name]) as engine:
        urls = [f"http://{host.name}/hops/xx", f"HTTP://{host.name}/a é.png?b=c#d", data_url(FILE)]
        redirected, direct, inline = engine.chat([asking("abc", url) for url in urls], sampled(1, 4))
        with pytest.raises(InvalidRequestError, match=r"messages\[0\].content\[0\] cannot be fetched: .* 404"):
            engine.chat(asking("abc", f"http://{host.name}/missing"))
    assert redirected.outputs == direct.outputs == inline.outputs
    assert "/a%20%C3%A9.png?b=c" in host.paths


def test_no_request_reaches_a_host_that_is_not_listed(host):
    with hosting() as other:
        for allowed, url, words in [
            ([], f"http://{other.name}/", "fetching is off"),
            (["127.0.0.1"], f"http://{other.name}/", "not in --allowed-media-domains"),
            ([host.name], f"http://{host.name}@{other.name}/", "not in --allowed-media-domains"),
            ([host.name], f"http://{host.name}/to/http://{other.name}/", "not in --allowed-media-domains"),
            ([host.name], f"http://{host.name}/to/file:///a.png", "no http or https URL"),
        ]:
            with pytest.raises(ImageError, match=words):
                Fetcher(allowed).fetch(url)
    assert other.paths == []


@pytest.mark.parametrize(
    ("path", "limit", "words"),
    [
        ("hops/xxx", {}, "over 3 redirects"),
        ("endless", {"MAX_FILE_BYTES": 2**20}, "larger than the limit"),
        ("dripping", {"TIMEOUT_S": 0.3}, "took over 0.3 s"),
    ],
)
def test_a_fetch_is_bounded(host, monkeypatch, path, limit, words):
    for name, value in limit.items():
        monkeypatch.setattr(fetching, name, value)
    with pytest.raises(ImageError, match=words):
        Fetcher([host.name]).fetch(f"http://{host.name}/{path}")


@pytest.mark.parametrize("entry", ["https://a.example", "*.example", "a.example/b", "a.example,b.example", "a:b", ""])
def test_an_entry_that_would_match_nothing_is_refused(entry):
    with pytest.raises(StartupError, match="HOST or HOST:PORT"):
        Fetcher([entry])
