"""The HTTP client of the command line and the benchmarks."""

import json
import ssl
import urllib.error
import urllib.request
from typing import Any

Body = dict[str, Any] | bytes | None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        return None


class HttpClient:
    """Calls one server. It uses no proxy and follows no redirect, so the API key goes nowhere else."""

    def __init__(
        self, url: str, timeout_s: float, api_key: str | None = None, tls: ssl.SSLContext | None = None
    ) -> None:
        self.url, self.timeout_s = url, timeout_s
        self._headers = {"Content-Type": "application/json"}
        if api_key:  # in UTF-8, though urllib encodes headers as Latin-1
            self._headers["Authorization"] = f"Bearer {api_key}".encode().decode("latin-1")
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls), _NoRedirects()
        self._opener = urllib.request.build_opener(*handlers)

    def open(self, path: str, body: Body = None, method: str | None = None) -> Any:
        """Return the open response, or raise HTTPError if its status is not 2xx."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, self._headers, method=method)
        return self._opener.open(request, timeout=self.timeout_s)

    def json(self, path: str, body: Body = None, method: str | None = None) -> Any:
        with self.open(path, body, method) as response:
            return json.load(response)

    def fetch(self, path: str, body: Body = None, method: str | None = None) -> tuple[int, bytes]:
        """Return the status, whatever it is, and the body."""
        try:
            response = self.open(path, body, method)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read()
