"""The server's TLS certificate and key.

The supervisor reads the files once and hands their content to each HTTP process, so that a replacement serves the same
certificate even if the files have gone or are half rewritten.
"""

import os
import ssl
from pathlib import Path
from typing import NoReturn

from engine_wire.errors import StartupError

from .config import ServerConfig


def read_pem(config: ServerConfig) -> str | None:
    """Return the certificate chain and its key, checked, or None without TLS."""
    if config.ssl_certfile is None:
        return None
    pem = chain = _read("--ssl-certfile", config.ssl_certfile)
    if "CERTIFICATE-----" not in chain:
        raise StartupError(f"--ssl-certfile {config.ssl_certfile} holds no certificate in the PEM format.")
    if config.ssl_keyfile:
        pem = f"{_read('--ssl-keyfile', config.ssl_keyfile)}\n{chain}"  # the first key counts
    if "PRIVATE KEY-----" not in pem:
        where = f"--ssl-keyfile {config.ssl_keyfile}" if config.ssl_keyfile else "Without --ssl-keyfile, --ssl-certfile"
        raise StartupError(f"{where} holds no private key in the PEM format.")
    try:
        server_context(pem, config.ssl_ciphers)
    except ssl.SSLError as error:
        is_mismatch = error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
        problem = "the key is not the certificate's" if is_mismatch else f"a file is damaged or too weak ({error})"
        raise StartupError(f"Cannot use --ssl-certfile and --ssl-keyfile: {problem}.") from None
    return pem


def server_context(pem: str, ciphers: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 and newer
    context.options |= ssl.OP_NO_RENEGOTIATION  # or one connection could demand handshakes without end
    if ciphers:
        try:
            context.set_ciphers(ciphers)
        except ssl.SSLError:
            raise StartupError(f"--ssl-ciphers {ciphers!r} names no cipher that `openssl ciphers` lists.") from None
    with open(os.memfd_create("lockstep-tls"), "w", encoding="utf-8") as file:  # OpenSSL wants a path
        file.write(pem)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=_refuse_password)
    return context


def _read(flag: str, path: str) -> str:
    try:
        return Path(os.path.expanduser(path)).read_text("utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read {flag} {path}: {error.strerror}.") from None
    except ValueError:
        raise StartupError(f"{flag} {path} is not text in the PEM format. Convert it with openssl.") from None


def _refuse_password() -> NoReturn:
    """OpenSSL would otherwise wait for one on the terminal."""
    raise StartupError("The key of --ssl-keyfile is encrypted. Decrypt it with `openssl pkey -in KEY -out PLAIN`.")
