"""LoRA adapters: loading and validating them, and storing them where the ranks can read them."""
