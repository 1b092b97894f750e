"""The rank processes: each holds a shard of the model, and nothing that the engine cannot send again."""
