"""The flags of `vllm serve`, and what becomes of each."""
