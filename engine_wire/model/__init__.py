"""The description of a model that all processes share: shapes, sharding, images and LoRA adapters."""
