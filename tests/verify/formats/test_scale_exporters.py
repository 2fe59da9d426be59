"""`--dequantize` on tiny models that each exporter quantises itself."""

import json
import os

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.cli import main

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def agree(capsys):
    """Follow the hint, and require what only the right scales reach."""

    def check(quantised, source, *options, snr=30):
        words = ["diff", str(quantised), str(source), "--min-snr", str(snr), *options]
        assert main(words) == 1
        assert "try --dequantize" in capsys.readouterr().out
        assert main([*words, "--dequantize"]) == 0, capsys.readouterr()

    return check


def uneven(*shape):
    """Random values whose size varies along each axis, so that a wrong axis shows."""
    values = np.random.default_rng(sum(shape)).normal(size=shape)
    for axis, size in enumerate(shape):
        values *= np.linspace(1, 2, size).reshape(-1, *[1] * (len(shape) - axis - 1))
    return (values / 8).astype("float32")


def onnx_model(path, nodes, shapes, x):
    onnx = pytest.importorskip("onnx")
    make = onnx.helper
    nodes = [make.make_node(kind, ins.split(), [out], out, **own) for kind, ins, out, own in nodes]
    stored = {n: uneven(*each) if isinstance(each, tuple) else each for n, each in shapes.items()}
    graph = make.make_graph(
        nodes,
        "g",
        [make.make_tensor_value_info("x", 1, x)],
        [make.make_tensor_value_info("y", 1, None)],
        [onnx.numpy_helper.from_array(each, name) for name, each in stored.items()],
    )
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=9), path)
    return path


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic", "pairs"])
def test_onnx_runtime(tmp_path, agree, form, per_channel):
    ort = pytest.importorskip("onnxruntime.quantization")
    nodes = [
        ("Conv", "x conv.weight conv.bias", "a", {}),
        ("ConvTranspose", "a up.weight up.bias", "b", {}),
        ("GlobalAveragePool", "b", "c", {}),
        ("Flatten", "c", "d", {}),
        ("Gemm", "d fc.weight fc.bias", "e", {"transB": 1}),
        ("Gemm", "e out.weight out.bias", "f", {}),
        ("MatMul", "f square", "g", {}),
        ("Gather", "table ids", "h", {}),
        ("Add", "g h", "i", {}),
        ("Mul", "i gain", "j", {}),
        ("Concat", "j token", "y", {"axis": 0}),
    ]
    shapes = dict.fromkeys(("conv.weight", "up.weight"), (8, 8, 3, 3))
    shapes |= dict.fromkeys(("fc.weight", "out.weight", "square", "table"), (8, 8))
    shapes |= dict.fromkeys(("conv.bias", "up.bias", "fc.bias", "out.bias", "gain"), (8,))
    shapes |= {"token": (1, 8), "ids": np.int64([2])}
    source, path = onnx_model(tmp_path / "a.onnx", nodes, shapes, (1, 8, 5, 5)), tmp_path / "b.onnx"
    if form == "dynamic":
        ort.quantize_dynamic(source, path, per_channel=per_channel)
    else:
        batches = iter([{"x": uneven(1, 8, 5, 5) / 8}])
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        options = {"extra_options": {"AddQDQPairToWeight": form == "pairs"}}
        options["quant_format"] = ort.QuantFormat["QDQ" if form == "pairs" else form]
        options["activation_type"] = ort.QuantType.QUInt8
        ort.quantize_static(source, path, reader, per_channel=per_channel, **options)
    agree(path, source)


@pytest.mark.parametrize("per_channel", [False, True])
def test_onnx_runtime_lstm(tmp_path, agree, per_channel):
    ort = pytest.importorskip("onnxruntime.quantization")
    nodes = [("LSTM", "x w r", "y", {"hidden_size": 2, "direction": "bidirectional"})]
    source = onnx_model(tmp_path / "a.onnx", nodes, {"w": (2, 8, 8), "r": (2, 8, 2)}, (3, 1, 8))
    ort.quantize_dynamic(source, tmp_path / "b.onnx", per_channel=per_channel)
    agree(tmp_path / "b.onnx", source)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_node_names_pair_dequantised_weights(tmp_path, agree, form):
    ort = pytest.importorskip("onnxruntime.quantization")
    torch, model = linear(8)
    model.extend([torch.nn.Linear(8, 8), torch.nn.Flatten(), torch.nn.Linear(16, 16)])
    source, path = torch_folder(tmp_path / "a", model.state_dict()), tmp_path / "b.onnx"
    x = uneven(1, 2, 8)
    torch.onnx.export(model, (torch.from_numpy(x),), path, input_names=["x"], dynamo=False)
    if form == "dynamic":
        ort.quantize_dynamic(path, path, per_channel=True)
    else:
        batches = iter([{"x": x}])
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        options = {"quant_format": ort.QuantFormat[form], "activation_type": ort.QuantType.QUInt8}
        ort.quantize_static(path, path, reader, per_channel=True, **options)
    agree(path, source, "--match-values")
    stored = model.state_dict()
    stored["0.weight"], stored["1.weight"] = stored["1.weight"], stored["0.weight"]
    assert not ac.diff_all(path, stored, dequantize=True, match_values=True, min_snr=30).ok


@pytest.fixture
def keras():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    return pytest.importorskip("keras")


def save(model, path):
    (model.save if path.suffix == ".keras" else model.save_weights)(path)
    return path


@pytest.mark.parametrize("suffix", [".weights.h5", ".keras"])
def test_keras_int8(tmp_path, agree, keras, suffix):
    layers, ids = keras.layers, keras.Input((3,), dtype="int32")
    x = layers.Embedding(8, 8)(ids) + layers.ReversibleEmbedding(8, 8, tie_weights=False)(ids)
    x = layers.Dense(8, use_bias=False)(layers.Dense(8)(x))
    x = layers.MultiHeadAttention(8, 8)(x, x)
    x = layers.EinsumDense("abc,dce->abed", (3, 5, 6), bias_axes="d")(x)
    if suffix == ".keras":
        x = keras.Sequential([layers.EinsumDense("abcd,ed->abce", (3, 5, 6))])(x)
    model = keras.Model(ids, x)
    model.set_weights([uneven(*each.shape) for each in model.weights])
    source = save(model, tmp_path / f"a{suffix}")
    model.quantize("int8")
    agree(save(model, tmp_path / f"b{suffix}"), source, snr=38)


@pytest.mark.parametrize("block_size", [-1, 4])
@pytest.mark.parametrize("kind", ["Dense", "Embedding"])
def test_keras_int4_is_refused(tmp_path, keras, kind, block_size):
    layer = (
        keras.layers.Dense(8, use_bias=False) if kind == "Dense" else keras.layers.Embedding(8, 8)
    )
    model = keras.Sequential([keras.Input((8,)), layer])
    model.set_weights([uneven(8, 8)])
    model.quantize(config=keras.quantizers.Int4QuantizationConfig(block_size=block_size))
    path = save(model, tmp_path / "a.weights.h5")
    with pytest.raises(ac.FormatError, match="Keras"):
        ac.diff_all(path, path, dequantize=True)


def torch_folder(folder, tensors, config=None):
    folder.mkdir()
    tensors = {name: each.detach().contiguous() for name, each in tensors.items()}
    pytest.importorskip("safetensors.torch").save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def linear(size):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(size, size, bias=False))
    model[0].weight.data = torch.from_numpy(uneven(size, size))
    return torch, model


@pytest.mark.parametrize("name", ["weight_scale_inv", "scale", "qscale_weight"])
def test_transformers_fp8(tmp_path, agree, name):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    from transformers import FineGrainedFP8Config
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = FineGrainedFP8Config(weight_block_size=(4, 8))
    quantizer, (torch, model) = FineGrainedFP8HfQuantizer(config), linear(16)
    made = fp8.Fp8Quantize(quantizer).convert({"0.weight": [model[0].weight]})
    codes, scale = made["0.weight"], made["0.weight_scale_inv"]
    values = fp8.Fp8Dequantize(quantizer)._dequantize_one(codes, scale, torch.float32)
    path = torch_folder(tmp_path / "b", {"0.weight": codes, f"0.{name}": scale}, config.to_dict())
    agree(path, torch_folder(tmp_path / "a", {"0.weight": values}), snr=120)


@pytest.mark.parametrize(
    "weights",
    [
        {"strategy": "tensor", "type": "float"},
        {"strategy": "channel", "symmetric": False},
        {"strategy": "group", "group_size": 4},
        {"strategy": "block", "block_structure": [4, 8], "type": "float"},
    ],
)
def test_compressed_tensors(tmp_path, agree, weights):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    torch, model = linear(16)
    source = torch_folder(tmp_path / "a", model.state_dict())
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 8, **weights}}}
    config = quantization.QuantizationConfig(config_groups=groups)
    quantization.apply_quantization_config(model, config)
    scale = model[0].weight_scale
    scale.data = torch.linspace(0.02, 0.03, scale.numel()).reshape(scale.shape)
    model[0].weight_zero_point.data.copy_(0 if weights.get("symmetric", True) else 5)
    kind = "float" if "type" in weights else "int"
    compressor = library.ModelCompressor.from_pretrained_model(
        model, quantization_format=f"{kind}-quantized"
    )
    compressor.compress_model(model)
    path = torch_folder(tmp_path / "b", model.state_dict())
    compressor.update_config(path)
    agree(path, source, snr=28)


@pytest.mark.parametrize(
    "recipe",
    [
        "FP8_DEFAULT",
        "INT8_WEIGHT_ONLY",
        "FP8_PER_CHANNEL_PER_TOKEN",
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY",
    ],
)
def test_modelopt(tmp_path, agree, recipe):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight

    torch, model = linear(256)
    source = torch_folder(tmp_path / "a", model.state_dict())
    mtq.quantize(model, getattr(mtq, f"{recipe}_CFG"), lambda own: own(torch.ones(1, 256)))
    _export_quantized_weight(model[0], torch.float32)
    tensors = {name: each for name, each in model.state_dict().items() if "quantizer" not in name}
    agree(torch_folder(tmp_path / "b", tensors, {"quant_method": "modelopt"}), source)


def test_modelopt_experts(tmp_path, agree):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    llama4 = pytest.importorskip("transformers.models.llama4.modeling_llama4")
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight

    torch, model = linear(1)
    config = llama4.Llama4TextConfig(hidden_size=8, intermediate_size=6, num_local_experts=2)
    model[0] = llama4.Llama4TextExperts(config)
    for each in model.parameters():
        each.data = torch.from_numpy(uneven(*each.shape))
    source = torch_folder(tmp_path / "a", model.state_dict())
    mtq.quantize(model, mtq.FP8_DEFAULT_CFG, lambda own: own(torch.ones(2, 8)))
    for name in "gate_up_proj", "down_proj":
        _export_quantized_weight(model[0], torch.float32, name)
    tensors = {name: each for name, each in model.state_dict().items() if "quantizer" not in name}
    assert "0.down_proj_weight_scale" in tensors
    agree(torch_folder(tmp_path / "b", tensors), source, snr=28)
