"""`lockstep incidents ID --html`: an incident saved as a web page."""

import os
import re
import sys
from pathlib import Path

from client.http.page import incident_page
from engine_wire.errors import LockstepError
from engine_wire.faults.incidents import Incident

_MAX_NAME_CHARS = 100


def save_page(incident: Incident, destination: str | None) -> None:
    """Write the page to `destination`: a file, a folder, "-" for stdout, or None for the working directory."""
    html = incident_page(incident).html.encode()
    if destination == "-":
        sys.stdout.buffer.write(html)
        return
    path = Path(destination or "")
    if os.path.isdir(path):
        # An incident file is untrusted, so its id must not choose the folder.
        path /= re.sub(r"[^\w-]", "_", incident.id[:_MAX_NAME_CHARS], flags=re.ASCII) + ".html"
    elif path.suffix == ".json":
        raise LockstepError(f"--html would write a web page to {path}, the name of an incident file. End it in .html.")
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(html)
    except OSError as error:
        raise LockstepError(f"Cannot write {path}: {error.strerror}. Name another place with --html FILE.") from None
    print(f"Wrote {path}")
