"""The worker processes (ranks). Each holds a model shard, and no state that the engine cannot send again."""
