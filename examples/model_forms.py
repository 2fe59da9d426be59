"""Compare MiniLM with its GGUF Q4_0, ONNX and float8 forms, by one command each.

Each form is also decoded by its own library, and every figure is checked against NumPy. The model
and its ONNX export take 180 MB to download; the other two forms are made here.

    pip install '.[examples,formats]'
    python examples/model_forms.py
"""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import onnx
import torch
from diff_figures import check_row
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from safetensors.torch import save_file

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
LAYERS, BLOCK, FLOAT8_MAX = 6, 128, 448
# Converters leave these out.
DROPPED = ("--exclude", "pooler.*", "--exclude", "*.position_ids")

Weights = dict[str, Any]


def write_gguf(model: Weights, path: Path) -> Weights:
    """Quantise the matrices to Q4_0, under llama.cpp's names. Return what `gguf` reads back."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, LAYERS)
    sources = {names.get_name(name, try_suffixes=(".weight", ".bias")): name for name in model}
    writer, kind = gguf.GGUFWriter(path, "bert"), gguf.GGMLQuantizationType.Q4_0
    writer.add_block_count(LAYERS)
    for name, source in sources.items():
        if model[source].ndim == 2:
            writer.add_tensor(name, gguf.quantize(model[source], kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, model[source])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tensors = gguf.GGUFReader(path).tensors
    return {sources[each.name]: gguf.dequantize(each.data, each.tensor_type) for each in tensors}


def read_onnx(path: Path) -> Weights:
    """The export's matrices are transposed and have no names. The graph says which is which."""
    graph = onnx.load(path).graph
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights:
            module = ".".join(node.name.split("/")[1:-1])
            weights[f"{module}.weight"] = weights.pop(node.input[1]).T
    return weights


def write_float8(model: Weights, folder: Path) -> Weights:
    """Store the matrices as float8 with a scale for each block. Return what torch makes of that."""
    stored = {name: torch.from_numpy(array) for name, array in model.items()}
    restored = dict(model)
    for name in (name for name, array in model.items() if array.ndim == 2):
        sizes = stored[name].abs()[None]
        scales = torch.nn.functional.max_pool2d(sizes, BLOCK, ceil_mode=True)[0] / FLOAT8_MAX
        rows, columns = stored[name].shape
        each = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :columns]
        stored[name] = (stored[name] / each).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"], restored[name] = scales, (stored[name].float() * each).numpy()
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    config = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return restored


def compare(form: Path, source: Path, options: list[str], decoded: Weights, model: Weights) -> None:
    """Run the command, and check the figures of each row against the decoded weights."""
    print(f"\n$ akg-compare diff {form.name} {source.name} {shlex.join(options)}")
    command = [sys.executable, "-m", "akg_compare", "diff", form, source, *options, "--json"]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    rows = {row["name"]: row for row in result["tensors"]}
    assert rows.keys() == model.keys()
    for name, row in rows.items():
        check_row(name, row, decoded[name], model[name])
    worst = min(rows.values(), key=lambda row: float(row["snr_db"]))
    print(f"OK: {len(rows)} tensors, {len(result['matched'])} of them matched under other names")
    print(f"The lowest SNR is {float(worst['snr_db']):.1f} dB, in {worst['name']}.")
    print("All six figures of each agree with NumPy in float64.")


def main() -> None:
    source = Path(hf_hub_download(MODEL, "model.safetensors"))
    export = Path(hf_hub_download(EXPORT, "onnx/model.onnx"))
    model = load_file(source)
    model = {n: model[n] for n in model if not n.startswith("pooler.") and "position_ids" not in n}
    with tempfile.TemporaryDirectory() as folder:
        q4, float8 = Path(folder, "model-Q4_0.gguf"), Path(folder, "model-fp8")
        forms = {
            q4: (["--min-snr", "15"], write_gguf(model, q4)),
            export: (["--match-values"], read_onnx(export)),
            float8: (["--dequantize", "--min-snr", "30"], write_float8(model, float8)),
        }
        for form, (options, decoded) in forms.items():
            compare(form, source, [*options, *DROPPED], decoded, model)


if __name__ == "__main__":
    main()
