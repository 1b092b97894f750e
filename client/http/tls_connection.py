"""An HTTP connection under TLS.

asyncio's own TLS shows a connection to its protocol only after the handshake, hides the socket's write buffer, and
takes 256 KiB for each. Here the cipher sits inside the watched connection, so the limits, timeouts and shares of
connections.py hold from the first byte, for a stalled handshake too.
"""

import asyncio
import contextlib
import ssl
import time
from typing import Any

import msgspec

from .connections import WatchedConnection
from .errors import Error
from .handshakes import Handshakes

_RECORD_BYTES = 2**14
_USE_HTTPS = msgspec.json.encode(
    Error(400, "This port serves HTTPS. Use https:// in the URL.", "https_required").for_openai()
)
_PLAIN_REFUSAL = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"
) % (len(_USE_HTTPS), _USE_HTTPS)


class _EncryptingTransport:
    """The socket's transport as uvicorn sees it. Nothing waits in here, so its buffer and flow control stay true."""

    def __init__(self, raw: asyncio.Transport, context: ssl.SSLContext) -> None:
        self.raw = raw
        self.incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self._outgoing, server_side=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.raw, name)

    def write(self, data: bytes) -> None:
        if data and not self.raw.is_closing():
            self.tls.write(data)
            self.flush()

    def flush(self) -> None:
        if self._outgoing.pending:
            self.raw.write(self._outgoing.read())

    def close(self) -> None:
        """Send close_notify, without waiting for the peer's."""
        if not self.raw.is_closing():
            with contextlib.suppress(ssl.SSLError):
                self.tls.unwrap()
            self.flush()
            self.raw.close()


class TlsConnection(WatchedConnection):
    def __init__(self, context: ssl.SSLContext, handshakes: Handshakes, number: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._context = context
        self._handshakes = handshakes
        self._number = number  # in the order of arrival
        self._cipher: _EncryptingTransport

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._cipher = _EncryptingTransport(transport, self._context)
        self.transport, self.scheme = self._cipher, "https"  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._cipher.incoming.write(data)
        if self._cipher.tls.version() is None:
            self.transport.pause_reading()
            self._handshakes.run(self.address, self._number, self._continue_handshake)
            return
        start, plain = time.thread_time(), self._decrypt()
        self._uncharged_s += time.thread_time() - start
        if plain:
            super().data_received(plain)
        elif not self.transport.is_closing():
            self.handle_events()  # so that records with no content are paced too

    def _continue_handshake(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()
            self._shared.serve_as_new(self)  # or a probe's request would wait behind a whole burst of greetings
            if plain := self._decrypt():
                super().data_received(plain)

    def _decrypt(self) -> bytes:
        """Return the content of the records that are complete. Close after the peer's last record, or a bad one."""
        cipher, pieces = self._cipher, []
        try:
            while piece := cipher.tls.read(_RECORD_BYTES):  # this runs the handshake first
                pieces.append(piece)
        except ssl.SSLWantReadError:
            cipher.flush()
            return b"".join(pieces)
        except ssl.SSLError as error:
            if error.reason == "HTTP_REQUEST":
                cipher.raw.write(_PLAIN_REFUSAL)
                cipher.raw.close()
        cipher.close()
        return b""
