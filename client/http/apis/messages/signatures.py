"""The signatures of thinking blocks. Clients drop a block that has none, and send back those that they got.

With `display: "omitted"` a block's text is empty, and its signature carries the thought to the next request. That is
an encoding and no secret.
"""

import base64
import hashlib

_CARRIES_THOUGHT = "lockstep"  # Base64 itself, so that the whole is


def sign(thought: str, *, is_omitted: bool) -> str:
    data = thought.encode()
    return (
        _CARRIES_THOUGHT * is_omitted + base64.b64encode(data if is_omitted else hashlib.sha256(data).digest()).decode()
    )


def thought_in(signature: str) -> str:
    """Return the thought that a signature carries. Another server's has none that can be read."""
    try:
        is_ours = signature.startswith(_CARRIES_THOUGHT)
        return base64.b64decode(signature.removeprefix(_CARRIES_THOUGHT)).decode() if is_ours else ""
    except ValueError:
        return ""
