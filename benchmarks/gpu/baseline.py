"""The GPU benchmark's baselines: memory bandwidth, and transformers on the same weights."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import tokenizers
import torch
import transformers

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}


def median_s(work: Callable[[], object], repeat: int) -> float:
    """Time `work`, which must wait for the GPU. A median needs no warm-up run."""
    times = []
    for _ in range(repeat):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def copy_bytes_per_s() -> float:
    """Return the bytes read plus written per second by a copy within the GPU."""
    source = torch.randn(2**29, device="cuda")
    target, rounds = torch.empty_like(source), 10

    def copy() -> None:
        for _ in range(rounds):
            target.copy_(source)
        torch.cuda.synchronize()

    return 2 * rounds * source.nbytes / median_s(copy, 5)


class Transformers:
    def __init__(self) -> None:
        config = transformers.LlamaConfig.from_dict(LLAMA_8B)
        with torch.device("cuda"):
            self._model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    @property
    def bytes_per_token(self) -> int:
        """The weights that each step must read: all but the embeddings."""
        return sum(weight.nbytes for name, weight in self._model.named_parameters() if "embed_tokens" not in name)

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder, max_shard_size="4GB")
        words = tokenizers.models.WordLevel({f"w{index}": index for index in range(LLAMA_8B["vocab_size"])}, "w0")
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)

    def generate(self, prompts: list[list[int]], num_tokens: int) -> None:
        inputs = torch.tensor(prompts, device="cuda")
        outputs = self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=num_tokens,
            do_sample=False,
            eos_token_id=None,
        ).cpu()
        assert outputs.shape[1] == inputs.shape[1] + num_tokens
