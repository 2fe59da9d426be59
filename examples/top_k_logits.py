"""Keep a language model's 50 best logits for sampling, in plain torch and with no sort.

python examples/top_k_logits.py
"""

import torch

import akg_compare as ac

SEQUENCES, WORDS, KEPT = 8, 151_936, 50


def top_k(logits: torch.Tensor, k: int, temperature: float) -> torch.Tensor:
    scaled = logits / temperature
    least = torch.topk(scaled, k).values[..., -1:]
    return scaled.masked_fill(scaled < least, -torch.inf)


# Only the k-th value is read, so one pass finds it and another masks. `scaled` is never stored.
fused = ac.fuse(top_k)

logits = torch.randn(SEQUENCES, WORDS, generator=torch.Generator().manual_seed(0))
masked = fused(logits, KEPT, 0.7)
assert torch.equal(masked, top_k(logits, KEPT, 0.7))
words = torch.multinomial(masked.softmax(-1), 1)
assert masked.gather(-1, words).isfinite().all()
print(f"{masked.isfinite().sum()} of {masked.numel():,} logits are left to sample from")
