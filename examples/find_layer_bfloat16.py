"""Find a wrong activation function in a late layer of a bfloat16 model, on a left-padded batch.

By layer 26 the rounding noise is as large as this fault, and right kernels disagree on padding. A
baseline deals with the first, and a mask with the second. The model takes 270 MB to download.

    pip install '.[examples]'
    python examples/find_layer_bfloat16.py
"""

from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

import akg_compare as ac

MODEL = "HuggingFaceTB/SmolLM2-135M"
FAULTY = "layers.26.mlp.act_fn"
TEXTS = ["The port ran twice as fast, but its answers had changed.", "def f(x): return"]


def load(dtype: str, attention: str) -> Any:
    return AutoModel.from_pretrained(MODEL, dtype=dtype, attn_implementation=attention)


def padded(texts: list[str]) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer(texts, padding=True, return_tensors="pt")


def activations_of(model: Any, batch: Any) -> ac.Recording:
    with torch.no_grad(), ac.record(model) as activations:
        model(**batch, use_cache=False)
    return activations


def compared(actual: ac.Recording, expected: ac.Recording, **options: Any) -> ac.DiffResult:
    # Only eager attention returns its scores.
    return ac.diff_all(actual, expected, exclude="*.self_attn:1", **options)


def main() -> None:
    batch = padded(TEXTS)
    mask = batch["attention_mask"]
    expected = activations_of(load("float32", "eager"), batch)
    baseline = activations_of(load("bfloat16", "eager"), batch)
    port = load("bfloat16", "sdpa")

    sound = compared(activations_of(port, batch), expected, baseline=baseline, where=mask)
    print(f"The sound port: {sound.summary()}")
    assert sound.ok

    port.set_submodule(FAULTY, torch.nn.GELU())
    actual = activations_of(port, batch)
    print(f"\nWith GELU for SiLU in {FAULTY}, the first divergence is")
    print(f"  with neither:  {compared(actual, expected).first_divergence}")
    print(f"  with the mask: {compared(actual, expected, where=mask).first_divergence}")
    result = compared(actual, expected, baseline=baseline, where=mask)
    print(f"  with both:     {result.first_divergence}")
    assert result.first_divergence == FAULTY

    place = [row.name for row in result.rows].index(FAULTY)
    print(f"\n{'module':<40}{'SNR, dB':>8}{'error ratio':>13}")
    for row in result.rows[place - 3 : place + 4]:
        figures = f"{row.report.snr_db:>8.1f}{row.report.error_ratio:>13.2f}"
        print(f"{row.name:<40}{figures}{'  <-' * (row.name == FAULTY)}")
        errors = [
            (n[row.name].double() - expected[row.name])[mask == 1] for n in (actual, baseline)
        ]
        ac.assert_close(row.report.error_ratio, (errors[0].norm() / errors[1].norm()).item())


if __name__ == "__main__":
    main()
