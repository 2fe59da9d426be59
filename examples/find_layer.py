"""Give one layer of MiniLM the wrong activation function, and find that layer from the outputs.

The port also runs in float16 with another attention kernel, so nearly every layer differs. The
model takes 90 MB to download.

    pip install '.[examples]'
    python examples/find_layer.py
"""

from typing import Any

import torch
from diff_figures import check_figures
from transformers import AutoModel, AutoTokenizer

import akg_compare as ac

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FAULTY = "encoder.layer.3.intermediate.intermediate_act_fn"
TEXT = "The port ran twice as fast, but nobody could say why its answers had changed."


def activations_of(model: Any, batch: Any) -> ac.Recording:
    with torch.no_grad(), ac.record(model) as activations:
        model(**batch)
    return activations


def main() -> None:
    batch = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")
    reference = AutoModel.from_pretrained(MODEL, attn_implementation="eager")
    port = AutoModel.from_pretrained(MODEL, attn_implementation="sdpa", dtype=torch.float16)
    expected = activations_of(reference, batch)

    sound = ac.diff_all(activations_of(port, batch), expected)
    print(f"The sound port: {sound.summary()}\nfirst divergence: {sound.first_divergence}")
    assert sound.first_divergence is None

    port.set_submodule(FAULTY, torch.nn.ReLU())
    actual = activations_of(port, batch)
    result = ac.diff_all(actual, expected)
    print(f"\nWith ReLU for GELU: {result.summary()}\nfirst divergence: {result.first_divergence}")
    assert result.first_divergence == FAULTY

    rows = [row for row in result.rows if row.report is not None]
    place = [row.name for row in rows].index(FAULTY)
    print(f"\n{'module':<52}{'SNR, dB':>8}{'max abs':>10}")
    for row in rows[place - 3 : place + 4]:
        figures = f"{row.report.snr_db:>8.1f}{row.report.max_abs:>10.3g}"
        print(f"{row.name:<52}{figures}{'  <-' * (row.name == FAULTY)}")
    check_figures(result, actual, expected)


if __name__ == "__main__":
    main()
