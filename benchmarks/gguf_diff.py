"""A Q4_0 GGUF file against its source: the command line, and a script on the `gguf` package."""

from __future__ import annotations

import json
import math
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import processes
from benchmarks.results import ALLOCATING, MISSING, NUMPY, Goal, Result, Settings, ratio

NAME = "akg-compare diff, a Q4_0 GGUF file against its source"
# At scale 1, the sizes of SmolLM2-135M and of its tokenizer.
_LAYERS, _TOKENS, _WIDTH, _HIDDEN, _HEADS, _KV_HEADS = 30, 49_152, 576, 1536, 9, 3
MIN_SNR = 15
# It works in float32, a tensor at a time, and finds only two of our figures.
_SCRIPT = f"""
import json, sys
import gguf, ml_dtypes, numpy as np
from safetensors import safe_open
reader = gguf.GGUFReader(sys.argv[1])
stored = {{tensor.name: tensor for tensor in reader.tensors}}
fact = lambda key: reader.fields["llama." + key].contents()
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, fact("block_count"))
heads = dict(q_proj=fact("attention.head_count"), k_proj=fact("attention.head_count_kv"))
rows = []
with safe_open(sys.argv[2], "numpy") as source:
    for name in source.keys():
        expected = source.get_tensor(name).astype(np.float32)
        tensor = stored[names.get_name(name, [".weight"])]
        actual = gguf.dequantize(tensor.data, tensor.tensor_type)
        if count := heads.get(name.split(".")[-2]):
            actual = actual.reshape(count, -1, 2, actual.shape[1]).swapaxes(1, 2)
        error = actual.reshape(expected.shape) - expected
        rel_l2 = np.sqrt(np.square(error).sum() / np.square(expected).sum())
        rows.append(dict(name=name, max_abs=float(np.abs(error).max()), rel_l2=float(rel_l2)))
print(json.dumps(dict(tensors=rows)))
sys.exit(any(row["rel_l2"] > 10 ** (-{MIN_SNR} / 20) for row in rows))
"""


def row(result: Result, settings: Settings) -> Result:
    if find_spec("gguf") is None:
        result.drop(NUMPY, MISSING, "this row needs the gguf package")
        return result
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, name)) for name in ("model-q4_0.gguf", "source.safetensors")]
        write_model(*files, settings.scale)
        return against_script(result, settings, NUMPY, _SCRIPT, files)


def against_script(
    result: Result, settings: Settings, peer: str, script: str, files: list[str], *flags: str
) -> Result:
    """Race the command line against a script that prints the same rows."""
    ours = processes.COMMAND_LINE, "diff", *files, f"--min-snr={MIN_SNR}", *flags
    jobs = {ALLOCATING: ours, peer: (script, *files)}
    seconds = settings.seconds or 8.0
    processes.race_jobs(
        result, jobs, lambda text: _check(text, processes.run(*jobs[peer])[1]), seconds
    )
    result.goals += [
        Goal(f"x {peer}", result.speedup(peer), 3.0),
        Goal("MB anonymous", ratio(result.extra_bytes.get(ALLOCATING), 1e6), 150.0, at_most=True),
    ]
    return result


def write_model(converted: str, source: str, scale: float) -> None:
    """Write a Llama with random weights in bfloat16, and its Q4_0 form with a tokenizer."""
    import gguf
    import ml_dtypes
    from safetensors.numpy import save_file

    layers, tokens = max(1, round(_LAYERS * scale)), max(32, round(_TOKENS * scale))
    writer, random = gguf.GGUFWriter(converted, "llama"), np.random.default_rng(0)
    writer.add_block_count(layers)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    # A larger model has the same tokenizer, and an embedding with more rows than it needs.
    words = [f"{n:x}ing" for n in range(min(tokens, _TOKENS))]
    writer.add_token_list(words)
    writer.add_token_types([1] * len(words))
    writer.add_token_merges([f"{word[:-3]} ing" for word in words])
    names, weights = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), {}
    for name, shape in _shapes(layers, tokens).items():
        weights[name] = (random.standard_normal(shape, np.float32) / 8).astype(ml_dtypes.bfloat16)
        values = weights[name].astype(np.float32)
        if heads := {"q_proj": _HEADS, "k_proj": _KV_HEADS}.get(name.split(".")[-2]):
            values = values.reshape(heads, 2, -1, _WIDTH).swapaxes(1, 2).reshape(shape)
        kind = gguf.GGMLQuantizationType["Q4_0" if shape[1:] else "F32"]
        stored = names.get_name(name, [".weight"])
        writer.add_tensor(stored, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_file(weights, source)
    # Writing back in the background would disturb the timing.
    for file in (converted, source):
        with open(file, "rb") as written:
            os.fsync(written.fileno())


def _shapes(layers: int, tokens: int) -> dict[str, tuple[int, ...]]:
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (_WIDTH,)),
        **{f"self_attn.{n}_proj": (_WIDTH, _WIDTH) for n in "qo"},
        **{f"self_attn.{n}_proj": (_WIDTH // _HEADS * _KV_HEADS, _WIDTH) for n in "kv"},
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (_HIDDEN, _WIDTH)),
        "mlp.down_proj": (_WIDTH, _HIDDEN),
    }
    shapes = {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (tokens, _WIDTH), "norm": (_WIDTH,)}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def _check(ours: str, script: str) -> None:
    def rows(printed: str) -> dict[str, Any]:
        return {entry["name"]: entry for entry in json.loads(printed)["tensors"]}

    found, wanted = rows(ours), rows(script)
    if found.keys() != wanted.keys() or not all(
        math.isclose(found[name][figure], wanted[name][figure], rel_tol=1e-5)
        for name in wanted
        for figure in ("max_abs", "rel_l2")
    ):
        raise processes.ChildError("wrong result")
