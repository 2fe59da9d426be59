"""Judge two ONNX exports by what they compute.

MiniLM's published export passes, and a copy of it with two weights swapped is caught at the first
of their modules. ResNet-18 passes, although its export has every BatchNorm folded into a
convolution. The models take 230 MB to download.

    pip install '.[examples,onnxruntime]'
    python examples/onnx_export.py
"""

import tempfile
from pathlib import Path

import onnx
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

import akg_compare as ac

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
RESNET = "timm/resnet18.a1_in1k"
TEXT = "The export loaded without a word, and nobody could say why its answers had changed."
# float32 sums in another order are over 100 dB; a fault is far under.
MIN_SNR = 80


def judged(title: str, path: Path | str, inputs: object, expected: ac.Recording) -> ac.DiffResult:
    result = ac.diff_all(ac.record_onnx(path, inputs), expected, min_snr=MIN_SNR)
    lowest = result.sorted("snr")[0]
    print(f"{title}\n  {result.summary()}\n  lowest SNR: {lowest.report.snr_db:.0f} dB")
    print(f"  first divergence: {result.first_divergence}")
    return result


def minilm(folder: Path) -> None:
    batch = AutoTokenizer.from_pretrained(MINILM)(TEXT, return_tensors="pt")
    source = AutoModel.from_pretrained(MINILM)
    with torch.no_grad(), ac.record(source) as expected:
        source(**batch)
    path = hf_hub_download(MINILM_ONNX, "onnx/model.onnx")
    assert judged("MiniLM, as published", path, batch, expected).ok

    model = onnx.load(path)
    nodes = {node.name: node for node in model.graph.node}
    query, key = (nodes[f"/encoder/layer.4/attention/self/{n}/MatMul"] for n in ("query", "key"))
    query.input[1], key.input[1] = key.input[1], query.input[1]
    onnx.save(model, swapped := folder / "swapped.onnx")
    result = judged("MiniLM, with a query and a key swapped", swapped, batch, expected)
    assert result.first_divergence == "encoder.layer.4.attention.self.query"


def resnet(folder: Path) -> None:
    source = torchvision.models.resnet18().eval()
    source.load_state_dict(load_file(hf_hub_download(RESNET, "model.safetensors")))
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), ac.record(source) as expected:
        source(image)
    torch.onnx.export(source, (image,), path := folder / "resnet.onnx", verbose=False)
    assert all(node.op_type != "BatchNormalization" for node in onnx.load(path).graph.node)
    result = judged("ResNet-18, with BatchNorm folded", path, image, expected)
    assert result.ok
    norms = {n for n, each in source.named_modules() if isinstance(each, torch.nn.BatchNorm2d)}
    assert norms <= {row.name for row in result.rows}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        minilm(Path(scratch))
        resnet(Path(scratch))
