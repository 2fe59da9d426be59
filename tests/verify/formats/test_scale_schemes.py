"""Each exporter's names, axes and direction, on files that are laid out as it lays them out.

`test_scale_exporters.py` has the same from the exporters themselves.
"""

import json
import zipfile

import h5py
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from safetensors.numpy import save_file

import akg_compare as ac
from akg_compare.cli import main

FLOAT8 = ml_dtypes.float8_e4m3fn
RNG = np.random.default_rng(0)
CODES = RNG.integers(-127, 128, (4, 4)).astype("int8")
SCALE, HALF, ZERO = np.float32([1, 2, 4, 8]), np.array(0.5, "float32"), np.array(3, "int8")


@pytest.fixture
def diff(capsys):
    def run(*words):
        status = main(["diff", *map(str, words)])
        return status, "".join(capsys.readouterr())

    return run


def saved(path, tensors):
    save_file({name: np.array(each, order="C") for name, each in tensors.items()}, path)
    return path


def follow_the_hint(diff, path, values):
    source = saved(path.with_name("source.safetensors"), values)
    status, text = diff(path, source)
    assert (status, "try --dequantize" in text) == (1, True), text
    status, text = diff(path, source, "--dequantize", "--atol", "0", "--rtol", "1e-6")
    assert status == 0, text


def refused(diff, path, cause):
    status, text = diff(path, path, "--dequantize")
    assert (status, cause in text) == (2, True), text
    if "without dequantizing" in text:
        assert diff(path, path)[0] == 0


def graph(nodes, stored):
    tensors = [onnx.numpy_helper.from_array(each, name) for name, each in stored.items()]
    return onnx.helper.make_graph(nodes, "g", [], [], tensors)


def onnx_file(folder, nodes, stored):
    onnx.save(onnx.helper.make_model(graph(nodes, stored)), folder / "model.onnx")
    return folder / "model.onnx"


def node(kind, inputs, output="y", **options):
    return make_node(kind, inputs.split(" "), [output], **options)


W, BIAS = {"w_quantized": CODES, "s": SCALE}, np.int32([9, -70000, 5, 1])
ROWS, COLUMNS = CODES * SCALE[:, None], CODES * SCALE
WITH_BIAS = W | {"b_quantized": BIAS, "xs": HALF}
PRODUCT = [node("Cast", "y", "c"), node("Mul", "xs s", "m"), node("Mul", "c m", "out")]
GRAPHS = {
    "default axis": ([node("DequantizeLinear", "w_quantized s")], W, {"w": COLUMNS}),
    "axis": ([node("DequantizeLinear", "w_quantized s", axis=-2)], W, {"w": ROWS}),
    "blocks": (
        [node("DequantizeLinear", "w s", axis=0, block_size=3)],
        {"w": CODES, "s": np.stack([SCALE, SCALE * 3])},
        {"w": COLUMNS * np.float32([[1], [1], [1], [3]])},
    ),
    "gather": (
        [node("Gather", "w_quantized i", "g"), node("DequantizeLinear", "g s z")],
        W | {"s": HALF, "z": ZERO},
        {"w": (CODES - np.float32(3)) / 2},
    ),
    "constant scale": (
        [
            make_node("Constant", [], ["s"], value=onnx.numpy_helper.from_array(HALF)),
            node("Identity", "s", "t"),
            node("DequantizeLinear", "w t"),
        ],
        {"w": CODES},
        {"w": CODES * HALF},
    ),
    "subgraph": (
        [node("If", "c", then_branch=graph([node("DequantizeLinear", "w_quantized s")], {}))],
        W,
        {"w": COLUMNS},
    ),
    "conv": (
        [node("QLinearConv", "x xs  w_quantized s    b_quantized")],
        WITH_BIAS,
        {"w": ROWS, "b": np.float32(BIAS * SCALE / 2)},
    ),
    "gemm": (
        [node("QGemm", "x xs  w_quantized s  b_quantized")],
        WITH_BIAS,
        {"w": COLUMNS, "b": np.float32(BIAS * SCALE / 2)},
    ),
    "integers": ([node("MatMulInteger", "x w_quantized"), *PRODUCT], W, {"w": COLUMNS}),
    "turned": (
        [node("MatMulInteger", "x w_Transposed_quantized"), *PRODUCT],
        {"w_Transposed_quantized": CODES, "s": SCALE},
        {"w": COLUMNS.T},
    ),
}


@pytest.mark.parametrize("case", GRAPHS)
def test_a_graph_gives_scales_and_axes(tmp_path, diff, case):
    nodes, stored, values = GRAPHS[case]
    follow_the_hint(diff, onnx_file(tmp_path, nodes, stored), values)


def test_a_graph_in_a_subfolder(tmp_path):
    (tmp_path / "model_index.json").write_text('{"unet": []}')
    (tmp_path / "unet").mkdir()
    onnx_file(tmp_path / "unet", *GRAPHS["axis"][:2])
    with ac.open_tensors(tmp_path, dequantize=True) as tensors:
        np.testing.assert_array_equal(tensors["unet/w"], ROWS)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([node("DequantizeLinear", "w_quantized other")], "that the graph computes"),
        ([node("Transpose", "w_quantized", "t"), node("DequantizeLinear", "t s")], "made from it"),
        ([node("DequantizeLinear", "w_quantized s", axis=n) for n in (0, 1)], "in each node"),
        ([node("DequantizeLinear", "w_quantized s", axis=2)], "do not line up"),
        ([node("MatMulNBits", "x w_quantized s")], "MatMulNBits"),
        ([node("Custom", "x w_quantized s")], "has no scales"),
    ],
)
def test_what_a_graph_leaves_open_is_refused(tmp_path, diff, nodes, cause):
    refused(diff, onnx_file(tmp_path, nodes, W), cause)


def test_a_weight_that_the_graph_quantises_is_not_multiplied(tmp_path, diff):
    nodes = [node("QuantizeLinear", "weight weight_scale", "q")]
    nodes += [node("DequantizeLinear", "q weight_scale")]
    path = onnx_file(tmp_path, nodes, {"weight": ROWS, "weight_scale": HALF})
    status, text = diff(path, saved(tmp_path / "a.safetensors", {"weight": ROWS}), "--dequantize")
    assert (status, "weight_scale (scale of a weight" in text) == (0, True)


def keras_layer(shape, reduced):
    """Return codes, the scales with the kernel's rank, and the values."""
    weight = RNG.normal(size=shape).astype("float32")
    scale = 127 / np.abs(weight).max(reduced, keepdims=True)
    codes = np.round(weight * scale).astype("int8")
    return codes, scale, codes / scale


def numbered(layers):
    return {f"{n}/vars/{at}": each for n, own in layers.items() for at, each in enumerate(own)}


def keras_file(folder, layers):
    with h5py.File(folder / "model.weights.h5", "w") as file:
        file.update(numbered(layers))
    return folder / "model.weights.h5"


def test_keras_divides(tmp_path, diff):
    dense, table = keras_layer((4, 4), 0), keras_layer((4, 4), 1)
    query = keras_layer((4, 4, 4), 0)
    attention = "layers/multi_head_attention/query_dense"
    stored = {
        "head": (dense[0], SCALE, dense[1].ravel()),
        "layers/dense_1": (dense[0], dense[1].ravel()),
        "layers/embedding": (table[0], table[1].ravel()),
        "untied": (table[0], table[1].ravel(), dense[0], dense[1].ravel()),
        attention: (query[0], query[1][None]),
    }
    values = {"head": (dense[2], SCALE), "layers/dense_1": dense[2:], "layers/embedding": table[2:]}
    values |= {"untied": (table[2], dense[2]), attention: query[2:]}
    follow_the_hint(diff, keras_file(tmp_path, stored), numbered(values))
    named = {"d/kernel": dense[0], "d/kernel_scale": dense[1].ravel()}
    assert ac.diff_all(named, {"d/kernel": dense[2]}, dequantize=True).ok


def test_only_its_equation_settles_a_square_einsum(tmp_path, diff):
    codes, scale, values = keras_layer((4, 4, 4), 1)
    path = keras_file(tmp_path, {"layers/einsum_dense": (codes, scale.transpose(1, 2, 0))})
    refused(diff, path, "save that as .keras")
    layer = {"class_name": "EinsumDense", "config": {"equation": "ab,cbd->adc"}}
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.write(path, path.name)
        archive.writestr("config.json", json.dumps({"config": {"layers": [layer]}}))
    follow_the_hint(diff, tmp_path / "model.keras", {"layers/einsum_dense/vars/0": values})


def test_keras_int4_is_refused(tmp_path, diff):
    packed = np.int8([[0x17, 0x23], [0x71, 0x05], [0x37, 0x11], [0x72, 0x44]])
    refused(diff, keras_file(tmp_path, {"layers/embedding": (packed, SCALE)}), "int4")
    refused(diff, keras_file(tmp_path, {"a": (packed, ROWS, CODES, SCALE)}), "not int8")


@pytest.mark.parametrize(
    ("weight", "scale", "activation"),
    [
        ("experts.down_proj", "experts.down_proj_weight_scale", "experts.down_proj_input_scale"),
        ("w1.weight", "w1.scale", "w1.activation_scale"),
        ("w1.weight", "w1.qscale_weight", "w1.qscale_act"),
    ],
)
def test_names_of_float8_scales(tmp_path, diff, weight, scale, activation):
    codes = CODES.astype(FLOAT8)
    plain = {"norm.weight": SCALE, "norm.scale": HALF, "attention.W_q": ROWS}
    path = saved(tmp_path / "a.safetensors", {weight: codes, scale: HALF, activation: HALF} | plain)
    follow_the_hint(diff, path, {weight: codes.astype("float32") / 2} | plain)


def test_a_square_follows_the_other_weights_or_is_refused(tmp_path, diff):
    square, path = {"a.weight": CODES, "a.weight_scale": SCALE}, tmp_path / "a.safetensors"
    refused(diff, saved(path, square), "save them with the shape (4, 1) or (1, 4)")
    follow_the_hint(
        diff, saved(path, square | {"a.weight_scale": SCALE[None]}), {"a.weight": COLUMNS}
    )
    for values, part in (ROWS, np.s_[:, :3]), (COLUMNS, np.s_[:3]):
        saved(path, square | {"b.weight": CODES[part], "b.weight_scale": SCALE})
        follow_the_hint(diff, path, {"a.weight": values, "b.weight": values[part]})


@pytest.mark.parametrize(("method", "factor"), [("fp8", 0.5), ("compressed-tensors", 1)])
def test_the_config_says_whether_floats_are_scaled_already(tmp_path, diff, method, factor):
    path = saved(tmp_path / "model.safetensors", {"weight": ROWS, "weight_scale": HALF})
    refused(diff, path, "put the model's config.json beside it")
    (tmp_path / "config.json").write_text(
        json.dumps({"quantization_config": {"quant_method": method}})
    )
    follow_the_hint(diff, path, {"weight": ROWS * factor})


def test_scales_in_another_shard(tmp_path, diff):
    shards = [
        {"a.weight": CODES, "a.weight_scale": HALF, "b.weight": CODES},
        {"b.weight_scale": HALF},
    ]
    paths = [saved(tmp_path / f"part{n}.safetensors", each) for n, each in enumerate(shards)]
    refused(diff, paths[0], "name the model's folder")
    places = {name: path.name for path, each in zip(paths, shards, strict=True) for name in each}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    values = dict.fromkeys(("a.weight", "b.weight"), CODES * HALF)
    assert ac.diff_all(tmp_path, values, dequantize=True).ok


def test_no_scale_that_could_matter_is_dropped():
    bare = {"a.weight": CODES, "a.weight_scale": HALF}
    static = bare | {"a.input_scale": HALF}
    assert ac.diff_all(static, bare, dequantize=True).ok
    for other in {"a.activation_scale": HALF}, {"a.input_scale": HALF, "a.k_scale": HALF}:
        assert not ac.diff_all(static, bare | other, dequantize=True).ok
    assert not ac.diff_all(bare | {"layer_output_scale": HALF}, bare, dequantize=True).ok


def test_initializers_without_their_graph(tmp_path, diff):
    stored = {"w_quantized": CODES, "w_scale": SCALE}
    refused(diff, saved(tmp_path / "a.safetensors", stored), "compare the .onnx file")
    path = onnx_file(tmp_path, [node("DequantizeLinear", "w_quantized w_scale")], stored)
    follow_the_hint(diff, path, {"w": COLUMNS})
    oblong = stored | {"w_quantized": CODES[:3]}
    assert ac.diff_all(oblong, {"w": COLUMNS[:3]}, dequantize=True).ok


def test_advice_on_blocks_and_on_two_scales(tmp_path, diff):
    path, cells = tmp_path / "model.safetensors", np.float32([[1], [2], [4]])
    stored = {"weight": np.ones((5, 2), "int8"), "weight_scale": cells}
    refused(diff, saved(path, stored | {"weight_scale_inv": cells}), "remove one")
    refused(diff, saved(path, stored), "put the model's config.json")
    config = '{"quantization_config": {"weight_block_size": [%d, 2]}}'
    (tmp_path / "config.json").write_text(config % 3)
    refused(diff, path, "correct that file")
    (tmp_path / "config.json").write_text(config % 2)
    follow_the_hint(diff, path, {"weight": cells.repeat(2, 0)[:5].repeat(2, 1)})
