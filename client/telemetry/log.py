"""The one logger. Children have no log of their own: they send their lines to the client."""

import logging

log = logging.getLogger("lockstep")


def origin(**fields: object) -> dict[str, object]:
    """A record's `extra`: its `process` and `pid` if that is not this one, and its `ranks` and `incident`."""
    return {"origin": {name: value for name, value in fields.items() if value}}
