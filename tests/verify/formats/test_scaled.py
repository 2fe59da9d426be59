"""Weights times the scales beside them, against NumPy's product with the scales repeated."""

import dataclasses
import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.verify.formats.blocks import Blocks, Boxes
from akg_compare.verify.formats.checkpoint import open_checkpoint
from akg_compare.verify.formats.quantised import tensor as scaled_tensor
from akg_compare.verify.formats.quantised.scaled import dequantized, scales_in
from akg_compare.verify.formats.tensors import ByteLayout, OpaqueTensor

FLOAT8 = ml_dtypes.float8_e4m3fn
DEEPSEEK = {"quant_method": "fp8", "weight_block_size": [4, 8]}


def compressed(*weights):
    groups = {f"group_{n}": {"weights": each} for n, each in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def codes(*shape, dtype="int8"):
    return np.random.default_rng(1).integers(-120, 120, shape).astype(dtype)


def scales(*shape):
    return np.array(np.random.default_rng(2).uniform(0.01, 2, shape), "float32")


def repeated(cells, steps, shape):
    for axis, step in enumerate(steps):
        cells = cells.repeat(step, axis)
    return cells[tuple(map(slice, shape))]


def write(folder, tensors, config=None):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def listed(folder):
    return dequantized(open_checkpoint(folder)[0], folder)


@pytest.mark.parametrize(
    ("shape", "stored", "cells", "steps", "config"),
    [
        ((6, 9), (), (1, 1), (6, 9), None),
        ((6, 9), (1,), (1, 1), (6, 9), DEEPSEEK),
        ((6, 9), (6,), (6, 1), (1, 9), None),
        ((6, 9), (9,), (1, 9), (6, 1), None),
        ((6, 6), (6,), (6, 1), (1, 6), {"quant_method": "modelopt"}),
        ((8, 16), (2, 1, 2, 1), (2, 2), (4, 8), None),
        ((2, 9, 18), (2, 3, 1, 3, 1), (2, 3, 3), (1, 4, 8), DEEPSEEK),
        ((6, 6), (6, 1), (6, 1), (1, 6), None),
        ((6, 6), (1, 6), (1, 6), (6, 1), None),
        ((8, 16), (2, 2), (2, 2), (4, 8), None),
        ((11, 21), (3, 3), (3, 3), (4, 8), DEEPSEEK),
        # These divide evenly too, into other blocks than the true ones.
        ((9, 18), (3, 3), (3, 3), (4, 8), DEEPSEEK),
        ((3, 18), (1, 3), (1, 3), (4, 8), compressed({"block_structure": [4, 8]})),
        ((9, 18), (3, 3), (3, 3), (4, 8), compressed({"block_structure": "4x8"})),
        ((5, 18), (5, 3), (5, 3), (1, 8), compressed({"group_size": 8}, {"group_size": 4})),
        ((2, 9, 18), (2, 3, 3), (2, 3, 3), (1, 4, 8), DEEPSEEK),
        ((2, 9, 18), (2,), (2, 1, 1), (1, 9, 18), None),
        ((2, 9, 18), (2, 9), (2, 9, 1), (1, 1, 18), None),
        ((2, 9, 18), (2, 18), (2, 1, 18), (1, 9, 1), None),
        ((0, 4), (0, 1), (0, 1), (1, 4), None),
    ],
)
def test_each_layout_of_scales(tmp_path, shape, stored, cells, steps, config):
    name = "experts.up_proj" if len(shape) == 3 else "up.weight"
    weight, scale = codes(*shape), scales(*stored)
    listing = listed(write(tmp_path, {name: weight, f"{name}_scale_inv": scale}, config))
    assert ([*listing.tensors], listing.warnings) == ([name], [])
    tensor = listing.tensors[name]
    expected = weight * repeated(scale.reshape(cells), steps, shape)
    np.testing.assert_array_equal(tensor.whole(), expected, strict=True)
    assert tensor.stored_dtype == "scaled int8"


@pytest.mark.parametrize("few", [0, 100])
def test_any_boxes_in_any_order(tmp_path, monkeypatch, few):
    monkeypatch.setattr(scaled_tensor, "_FEW_SCALES", few)
    weight, scale, rng = codes(19, 37), scales(5, 5), np.random.default_rng(0)
    write(tmp_path, {"weight": weight, "weight_scale": scale}, DEEPSEEK)
    tensor, expected = (
        listed(tmp_path).tensors["weight"],
        weight * repeated(scale, (4, 8), (19, 37)),
    )
    boxes = [tuple(slice(*sorted(rng.integers(0, n, 2))) for n in (20, 38)) for _ in range(60)]
    for blocks in Boxes.of((19, 37), boxes), *(Blocks((19, 37), n, 50) for n in ("C", "F", None)):
        for block, data in zip(blocks, tensor.read(blocks), strict=True):
            np.testing.assert_array_equal(data, expected[block], strict=True)


def test_memory_stays_flat(tmp_path):
    write(tmp_path, {"weight": np.ones((2048, 2048), "int8"), "weight_scale": scales(2048, 256)})
    tensor, blocks = listed(tmp_path).tensors["weight"], Blocks((2048, 2048), "C", 1 << 16)
    next(tensor.read(blocks))
    tracemalloc.start()
    count = sum(block.size for block in tensor.read(blocks))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 1 << 20) == (2048 * 2048, True)


@pytest.mark.parametrize("is_opaque", [False, True])
def test_every_float8_times_every_bare_exponent(tmp_path, is_opaque):
    exponents = np.arange(256, dtype="uint8")
    weight = np.tile(exponents, (256, 1)).view(FLOAT8)
    write(tmp_path, {"weight": weight, "weight_scale": exponents[:, None]})
    factors = exponents.view(ml_dtypes.float8_e8m0fnu).astype("float32")[:, None]
    with np.errstate(all="ignore"):
        expected = weight.astype("float32") * factors
    listing = open_checkpoint(tmp_path)[0]
    if is_opaque:
        data = listing.tensors["weight_scale"]
        data = dataclasses.replace(data, layout=ByteLayout.packed((256,), exponents.dtype, "C"))
        listing.tensors["weight_scale"] = OpaqueTensor(data.source, "F8_E8M0", (256, 1), data)
    np.testing.assert_array_equal(dequantized(listing, None).tensors["weight"].whole(), expected)


@pytest.mark.parametrize("stored", ["up.weight", "up.weight_quantized"])
def test_zero_points_are_subtracted(tmp_path, stored):
    weight, scale, zero = codes(6, 9, dtype="uint8"), scales(6, 1), codes(6, 1, dtype="uint8")
    write(tmp_path, {stored: weight, "up.weight_scale": scale, "up.weight_zero_point": zero})
    ((name, tensor),) = listed(tmp_path).tensors.items()
    assert name == "up.weight"
    np.testing.assert_array_equal(tensor.whole(), (weight.astype("float32") - zero) * scale)


def test_what_is_no_weights_scale_stays_or_is_named(tmp_path):
    plain = {
        "logit": scales(2),
        "logit_scale": scales(),
        "a.k_scale": scales(),
        "a.bias": scales(6),
    }
    assert not scales_in(open_checkpoint(write(tmp_path, plain))[0])
    assert listed(tmp_path).tensors.keys() == plain.keys()
    own = {"a.weight": codes(6, 9), "a.weight_scale": scales(), "a.input_scale": scales()}
    assert scales_in(open_checkpoint(write(tmp_path, plain | own))[0])
    listing = listed(tmp_path)
    assert listing.tensors.keys() - listing.optional == {
        "logit",
        "logit_scale",
        "a.bias",
        "a.weight",
    }
    assert listing.optional == dict.fromkeys(("a.input_scale", "a.k_scale"), "activation scale")
    assert dequantized(listing, tmp_path) == listing


def test_a_weight_that_was_only_calibrated_is_not_multiplied(tmp_path):
    write(tmp_path, {"weight": scales(6, 9), "weight_scale": scales(6, 1)}, compressed({}))
    listing = listed(tmp_path)
    np.testing.assert_array_equal(listing.tensors["weight"].whole(), scales(6, 9))
    assert [*listing.optional] == ["weight_scale"]


def test_tied_weights_and_scales(tmp_path):
    stored = {"a.weight": codes(6, 9), "a.weight_scale": scales(), "c.weight_scale": scales(6)}
    listing = open_checkpoint(write(tmp_path, stored))[0]
    listing.aliases = {"b.weight": "a.weight", "b.weight_scale": "a.weight_scale"}
    listing.aliases["c.weight"] = "a.weight"
    listing = dequantized(listing, tmp_path)
    assert ([*listing.tensors], listing.aliases) == (
        ["a.weight", "c.weight"],
        {"b.weight": "a.weight"},
    )
    np.testing.assert_array_equal(listing.tensors["c.weight"].whole(), codes(6, 9) * scales(6, 1))


def test_a_subfolder_has_its_own_config(tmp_path):
    (
        write(tmp_path, {"bias": scales(2)}, {"weight_block_size": [3, 6]}) / "model_index.json"
    ).write_text('{"unet": []}')
    write(tmp_path / "unet", {"weight": codes(9, 18), "weight_scale": scales(3, 3)}, DEEPSEEK)
    assert listed(tmp_path).tensors["unet/weight"].grid.steps == (4, 8)


def test_doubtful_shapes_give_warnings(tmp_path):
    shapes = {"b": ((6, 9), (9,)), "c": ((9, 18), (3, 3))}
    stored = {f"{name}.weight": codes(*shape) for name, (shape, _) in shapes.items()}
    stored |= {f"{name}.weight_scale": scales(*shape) for name, (_, shape) in shapes.items()}
    odd, lone = listed(write(tmp_path, stored | {"d.weight_scale": scales()})).warnings
    assert lone.startswith("d.weight_scale has no")
    assert odd.startswith("c.weight is taken to have blocks of 3x6")


def scaled(weight=None, scale=None, **others):
    weight = codes(9, 32) if weight is None else weight
    return {"weight": weight, "weight_scale": scales() if scale is None else scale} | others


BYTES, WORDS = codes(9, 32, dtype="uint8"), codes(9, 4, dtype="int32")


@pytest.mark.parametrize(
    ("tensors", "config", "named"),
    [
        ({"qweight": WORDS, "qzeros": WORDS, "scales": scales(2)}, None, "GPTQ or AWQ"),
        (
            {"qweight": WORDS, "scales": scales(2)},
            {"quant_method": "awq"},
            "'up.qzeros' is missing",
        ),
        ({"weight": BYTES, "weight.absmax": scales(2)}, None, "bitsandbytes"),
        ({"weight": codes(9, 32), "SCB": scales(9)}, None, "bitsandbytes"),
        (
            {"weight_packed": WORDS, "weight_scale": scales(9, 1)},
            compressed({}),
            "weight_shape' is missing",
        ),
        ({"down_proj_blocks": BYTES, "down_proj_scales": BYTES}, None, "MXFP4"),
        ({"codes": WORDS}, {"quant_method": "aqlm"}, "(aqlm)"),
        ({"weight": codes(9, 32, dtype=FLOAT8), "scale_weight": scales()}, None, "scale_weight"),
        ({"weight": codes(9, 32), "scale": scales()}, None, "'up.scale' beside it"),
        ({"w1": codes(2, 9, 32), "w1_scales": scales(2)}, None, "'up.w1_scales' beside it"),
        ({"w1": codes(2, 9, 32), "w1_weight_scale_2": scales(2)}, None, "NVFP4"),
        ({"w1": codes(2, 9, 32)}, {"quant_method": "modelopt"}, "has no scales"),
        (scaled(), {"quant_method": "int8"}, "(int8)"),
        ({"w_quantized": codes(6, 6), "w_scale": scales(6)}, None, "only its graph"),
        (scaled(), {"quant_method": "bitnet"}, "(bitnet)"),
        (scaled(BYTES, weight_scale_2=scales()), {"quant_method": "modelopt"}, "NVFP4"),
        (scaled(scale=scales(9, 2)), {"quant_method": "fp8"}, "MXFP4"),
        (scaled(BYTES, codes(9, 2, dtype="uint8")), None, "MXFP4"),
        (scaled(BYTES), None, "packed in uint8"),
        (scaled(WORDS), None, "packed in int32"),
        (scaled(weight_g_idx=WORDS), None, "reordered groups"),
        (scaled(weight_offset=scales()), None, "weight_offset"),
        (scaled(weight_zero_point=codes(9)), None, "zero points of another shape"),
        (scaled(weight_scale_inv=scales()), None, "has both"),
        (scaled(scale=codes(9)), None, "scales of int8"),
        (scaled(scale=scales(2, 4)), None, "no block size; put the model's config.json"),
        (scaled(scale=scales(3, 2)), DEEPSEEK, "fit none of the block sizes in config.json (4x8)"),
        (scaled(scale=scales(9, 2)), compressed({"group_size": 16}, {"group_size": 20}), "several"),
        (scaled(scale=scales(3)), None, "do not line up"),
        (scaled(scale=scales(0, 4)), None, "do not line up"),
        (scaled(), {"weight_block_size": [0, 128]}, "config.json has a malformed"),
        (scaled(), {"weight_block_size": 128}, "config.json has a malformed"),
        (scaled(), ["fp8"], "config.json has a malformed"),
    ],
)
def test_what_cannot_be_dequantised_is_named(tmp_path, capsys, tensors, config, named):
    write(tmp_path, {f"up.{name}": array for name, array in tensors.items()}, config)
    assert main(["diff", str(tmp_path), str(tmp_path), "--dequantize"]) == 2
    assert named in capsys.readouterr().err


def test_a_container_is_dequantised_too():
    weight, scale = codes(6, 9), scales(6, 1)
    expected = {"up": {"weight": weight * scale}, "name": "mlp"}
    actual = {"up": {"weight": weight, "weight_scale": scale}, "name": "mlp"}
    rows = ac.diff_all(actual, expected, dequantize=True).rows
    assert [(row.name, row.status) for row in rows] == [("up.weight", "same"), ("name", "same")]
    with pytest.raises(ac.FormatError, match=r"actual holds 'weight'.*GPTQ"):
        ac.diff_all({"qweight": WORDS}, {"qweight": WORDS}, dequantize=True)
