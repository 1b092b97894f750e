"""Carries a thought to the next request, in the opaque field that clients send back when they drop its text.

That is a thinking block's `signature`, or a reasoning item's `encrypted_content`. It is an encoding and no secret.
"""

import base64

_PREFIX = "lockstep"  # Base64 itself, so that the whole is


def seal(thought: str) -> str:
    return _PREFIX + base64.b64encode(thought.encode()).decode()


def unseal(sealed: str) -> str:
    """Return the thought, or "" if another server sealed it."""
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX)).decode() if sealed.startswith(_PREFIX) else ""
    except ValueError:
        return ""
