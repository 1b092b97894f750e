"""The client's tokenizer, serialized in shared memory for llguidance.

The grammar checker and the ranks read this copy instead of the model's files. So they have the tokens that only
tokenizer_config.json adds, and they can restart after the files have changed or gone.

The file starts empty, so that the engine can start while the client loads the tokenizer. It is sealed once complete.
"""

import fcntl
import os
import time

_POLL_S = 0.005


def create_tokenizer_file() -> int:
    return os.memfd_create("lockstep-tokenizer", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)


def write_tokenizer(fd: int, data: bytes, *, is_last: bool = True) -> None:
    """Append to the file."""
    with open(fd, "wb", closefd=False) as file:
        file.write(data)
    if is_last:
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK)


def is_written(fd: int) -> bool:
    return bool(fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_WRITE)


def read_tokenizer(fd: int) -> bytes:
    """Wait until the file is sealed, and read it. A client that cannot write it ends every waiting process."""
    while not is_written(fd):
        time.sleep(_POLL_S)
    return os.pread(fd, os.fstat(fd).st_size, 0)
