"""The size of a control: the ordinary request that runs after a fault, to tell a broken server from a poison request.

The client writes the controls, and the ranks keep blocks for one outside the pool, so both need its length.
"""

CANARY_PREFIX = "control-"  # of a control's request id
NUM_DECODE_STEPS = 4

_NUM_BLOCKS = 4
_MIN_TOKENS, _MAX_TOKENS = 96, 512


def max_canary_len(block_size: int) -> int:
    """Return the most tokens in a control, prompt and output together."""
    return min(max(_NUM_BLOCKS * block_size, _MIN_TOKENS), _MAX_TOKENS)


def num_canary_blocks(block_size: int) -> int:
    """Return how many blocks the ranks keep for a control, between the pool's and those of swap space."""
    return -(-max_canary_len(block_size) // block_size)
