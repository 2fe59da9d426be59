"""A GPTQ model against its source: the command line, and a script in torch."""

from __future__ import annotations

import json
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.gguf_diff import MIN_SNR, against_script
from benchmarks.results import MISSING, Result, Settings

NAME = "akg-compare diff, a GPTQ model against its source"
# At scale 1, the linear layers of half of Llama 3.2 1B.
_LAYERS, _WIDTH, _HIDDEN, _KV_WIDTH, _GROUP = 8, 2048, 8192, 512, 128
_CONFIG = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": False, "desc_act": True}
# It works in float32, a tensor at a time, and finds only two of our figures.
_SCRIPT = f"""
import json, sys, torch
from safetensors import safe_open
shifts, rows = torch.arange(0, 32, 4, dtype=torch.int32), []
with safe_open(sys.argv[1], "pt") as packed, safe_open(sys.argv[2], "pt") as source:
    for name in source.keys():
        part = lambda end: packed.get_tensor(name.removesuffix("weight") + end)
        codes = (part("qweight")[:, None] >> shifts[:, None]).bitwise_and_(15).flatten(0, 1)
        zeros = ((part("qzeros")[..., None] >> shifts) + 1 & 15).flatten(1)
        groups = part("g_idx").long()
        actual = part("scales").float()[groups].mul_(codes.sub_(zeros[groups]))
        expected = source.get_tensor(name).float()
        error = actual.sub_(expected.T)
        max_abs = float(error.abs().max())
        rel_l2 = float((error.square_().sum() / expected.square_().sum()).sqrt())
        rows.append(dict(name=name, max_abs=max_abs, rel_l2=rel_l2))
print(json.dumps(dict(tensors=rows)))
sys.exit(any(row["rel_l2"] > 10 ** (-{MIN_SNR} / 20) for row in rows))
"""


def row(result: Result, settings: Settings) -> Result:
    if find_spec("torch") is None:
        result.drop("torch", MISSING, "this row needs torch")
        return result
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, name)) for name in ("model.safetensors", "source.safetensors")]
        write_model(*files, settings.scale)
        Path(folder, "config.json").write_text(json.dumps({"quantization_config": _CONFIG}))
        return against_script(result, settings, "torch", _SCRIPT, files, "--dequantize")


def write_model(quantised: str, source: str, scale: float) -> None:
    """Write random weights in bfloat16, and round them in groups that activations would order."""
    import ml_dtypes
    from safetensors.numpy import save_file

    # Under one layer, the layer gets narrower.
    part, random = min(1.0, _LAYERS * scale) ** 0.5, np.random.default_rng(0)
    width, hidden, kv_width = (
        max(1, round(size * part / _GROUP)) * _GROUP for size in (_WIDTH, _HIDDEN, _KV_WIDTH)
    )
    shapes = dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (width, width))
    shapes |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (kv_width, width))
    shapes |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (hidden, width))
    shapes["mlp.down_proj"] = width, hidden
    weights, packed = {}, {}
    for name, shape in shapes.items():
        weight = (random.standard_normal(shape, np.float32) / 8).astype(ml_dtypes.bfloat16)
        parts = _rounded(weight.astype(np.float32).T, random.permutation(shape[1]))
        for layer in range(max(1, round(_LAYERS * scale))):
            weights[f"model.layers.{layer}.{name}.weight"] = weight
            packed |= {f"model.layers.{layer}.{name}.{end}": each for end, each in parts.items()}
    for tensors, file in ((packed, quantised), (weights, source)):
        save_file(tensors, file)
        # Writing back in the background would disturb the timing.
        with open(file, "rb") as written:
            os.fsync(written.fileno())


def _rounded(weight: np.ndarray, order: np.ndarray) -> dict[str, np.ndarray]:
    grouped = weight[order].reshape(-1, _GROUP, weight.shape[1])
    least, groups = grouped.min(1), np.argsort(order) // _GROUP
    scales = ((grouped.max(1) - least) / 15).astype(np.float16)
    zeros = np.round(-least / scales).clip(1, 15)
    codes = (np.round(weight / scales[groups]) + zeros[groups]).clip(0, 15)

    def words(values: np.ndarray) -> np.ndarray:
        nibbles = np.ascontiguousarray(values, np.uint8)
        return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.int32)

    return {
        "qweight": np.ascontiguousarray(words(codes.T).T),
        "qzeros": words(zeros - 1),
        "scales": scales,
        "g_idx": groups.astype(np.int32),
    }
