"""Weight loading: a rank's slices of the checkpoint and of LoRA adapters."""
