"""Weights of four bits, against each library's own packing and decoding."""

import json
import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import akg_compare as ac

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def torch():
    library = pytest.importorskip("torch")
    library.manual_seed(0)
    with library.no_grad():
        yield library


def one_file_of(package, path):
    """These packages no longer import beside a current transformers, but their layers run."""
    if not (spec := find_spec(package)):
        pytest.skip(f"needs {package}: pip install --no-deps auto-gptq autoawq")
    return runpy.run_path(str(Path(spec.origin).parent / path))


def decoded(folder, tensors, config=None, name="0.weight"):
    from safetensors.torch import save_file

    save_file({n: each.contiguous() for n, each in tensors.items()}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    with ac.open_tensors(folder, dequantize=True) as found:
        return np.array(found[name])


@pytest.mark.parametrize(("kernel", "reordered"), [("cuda", True), ("cuda_old", False)])
def test_auto_gptq(tmp_path, torch, kernel, reordered):
    pytest.importorskip("transformers.pytorch_utils")
    made = one_file_of("auto_gptq", f"nn_modules/qlinear/qlinear_{kernel}.py")["QuantLinear"]
    layer, source = made(4, 32, 96, 32, False), torch.nn.Linear(96, 32, bias=False)
    groups = (torch.randperm(96) if reordered else torch.arange(96)).int() // 32
    scales, zeros = torch.rand(32, 3) / 100 + 0.02, torch.randint(6, 10, (32, 3)).float()
    layer.pack(source, scales, zeros, groups)
    if not reordered:
        # Any zero, also that which wraps around.
        layer.qzeros = torch.randint(-(2**31), 2**31, layer.qzeros.shape).int()
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": reordered}
    found = decoded(tmp_path, torch.nn.Sequential(layer).state_dict(), config)
    assert np.array_equal(found, layer(torch.eye(96)).T)
    assert not reordered or np.abs(found - source.weight.numpy()).max() < 0.016


def test_auto_awq(tmp_path, torch):
    decode = one_file_of("awq", "utils/packing_utils.py")["dequantize_gemm"]
    codes, zeros = (torch.randint(-(2**31), 2**31, (n, 5)).int() for n in (96, 3))
    tensors = {"0.qweight": codes, "0.qzeros": zeros, "0.scales": torch.rand(3, 40)}
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    assert np.array_equal(decoded(tmp_path, tensors, config), decode(*tensors.values(), 4, 32).T)


@pytest.mark.parametrize(
    "weights",
    [
        {"strategy": "group", "group_size": 32},
        {"strategy": "group", "group_size": 32, "symmetric": False},
        {"strategy": "channel", "symmetric": False},
        {"strategy": "tensor", "symmetric": False},
        {"strategy": "block", "block_structure": [4, 32]},
        "MXFP4A16",
        "NVFP4A16",
    ],
)
def test_compressed_tensors(tmp_path, torch, weights):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model = torch.nn.Sequential(torch.nn.Linear(96, 12, bias=False))
    group = (
        quantization.preset_name_to_scheme(weights, ["Linear"])
        if isinstance(weights, str)
        else {"targets": ["Linear"], "weights": {"num_bits": 4, **weights}}
    )
    config = quantization.QuantizationConfig(config_groups={"group_0": group})
    quantization.apply_quantization_config(model, config)
    # Powers of two, as the library decodes floats in bfloat16.
    layer = model[0]
    layer.weight_scale.data = 2.0 ** torch.randint(-7, -4, layer.weight_scale.shape)
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data.fill_(64)
        layer.weight_scale.data *= 64
    if hasattr(layer, "weight_zero_point"):
        zeros = torch.randint(-8, 8, layer.weight_zero_point.shape)
        layer.weight_zero_point.data.copy_(zeros * ("symmetric" in weights))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(tmp_path)
    assert "0.weight_packed" in model.state_dict()
    found = decoded(tmp_path, model.state_dict())
    compressor.decompress_model(model)
    assert len(np.unique(found)) > 8
    assert np.array_equal(found, model[0].weight.float())


def test_gpt_oss(tmp_path, torch):
    decode = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    blocks, scales = torch.randint(256, (2, 5, 3, 16)), torch.randint(100, 150, (2, 5, 3))
    tensors = {"down_proj_blocks": blocks.byte(), "down_proj_scales": scales.byte()}
    found = decoded(tmp_path, tensors, {"quant_method": "mxfp4"}, "down_proj")
    assert np.array_equal(found, decode(*tensors.values(), dtype=torch.float32))


def test_modelopt(tmp_path, torch):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = torch.nn.Sequential(torch.nn.Linear(96, 12, bias=False))
    source = model[0].weight.clone()
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda own: own(torch.ones(1, 96)))
    _export_quantized_weight(layer := model[0], torch.float32)
    tensors = {name: each for name, each in model.state_dict().items() if "quantizer" not in name}
    said = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    found = decoded(tmp_path, tensors, convert_hf_quant_config_format(said))
    wanted = NVFP4QTensor(source.shape, source.dtype, layer.weight).dequantize(
        scale=layer.weight_scale, double_scale=layer.weight_scale_2, block_sizes={-1: 16}
    )
    assert np.array_equal(found, wanted)
    assert ac.diff_all(tmp_path, {"0.weight": source}, dequantize=True, min_snr=18).ok
