"""Weights of four bits, packed here one element at a time. The exporters' own are tested apart."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.verify.formats.blocks import Blocks
from akg_compare.verify.formats.checkpoint import open_checkpoint
from akg_compare.verify.formats.quantised.scaled import dequantized

slow = pytest.mark.exhaustive


def words(values, axis, order=range(8), dtype="uint32"):
    values = np.moveaxis(values, axis, -1)
    values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % len(order))])
    packed = sum(values[..., n :: len(order)] << 4 * place for place, n in enumerate(order))
    packed = np.moveaxis(packed, -1, axis).astype(dtype)
    return np.ascontiguousarray(packed.view("int32") if dtype == "uint32" else packed)


def integers(n, k, group, reordered=False, symmetric=False):
    random, count = np.random.default_rng(0), -(-k // group)
    codes, zeros = random.integers(16, size=(n, k)), random.integers(16, size=(n, count))
    zeros = np.full_like(zeros, 8) if symmetric else zeros
    scales = random.uniform(0.1, 2, (n, count)).astype("float16")
    groups = np.int32(random.permutation(k) if reordered else np.arange(k)) // group
    return codes, zeros, scales, groups, np.float32(codes - zeros[:, groups]) * scales[:, groups]


def gptq(n=24, k=64, group=16, reordered=False, symmetric=False, layout="gptq"):
    codes, zeros, scales, groups, weight = integers(n, k, group, reordered, symmetric)
    tensors = {"qweight": words(codes.T, 0), "scales": scales.T.copy(), "g_idx": groups}
    tensors["qzeros"] = words((zeros.T - (layout == "gptq")) % 16, 1)
    config = {"quant_method": "gptq", "bits": 4, "group_size": group if group < k else -1}
    config |= {"sym": symmetric, "desc_act": reordered, "checkpoint_format": layout}
    return tensors, config, weight


def awq():
    (codes, zeros, scales, _, weight), order = integers(24, 64, 16), (0, 2, 4, 6, 1, 3, 5, 7)
    tensors = {"qweight": words(codes.T, 1, order), "qzeros": words(zeros.T, 1, order)}
    config = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM"}
    return tensors | {"scales": scales.T.copy()}, config, weight


def compressed(**weights):
    groups = {"group_0": {"weights": {"num_bits": 4, **weights}}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def int4(n=24, k=64, group=16, reordered=False, symmetric=False):
    codes, zeros, scales, groups, weight = integers(n, k, group, reordered, symmetric)
    tensors = {"weight_packed": words(codes, 1), "weight_scale": scales}
    tensors |= {"weight_shape": np.int64([n, k])} | ({"weight_g_idx": groups} if reordered else {})
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros, 0)}
    said = {"group_size": group if group < k else None, "actorder": "group" if reordered else None}
    return tensors, compressed(type="int", symmetric=symmetric, **said), weight


def floats(*shape):
    codes = np.random.default_rng(0).integers(16, size=shape).astype("uint8")
    return words(codes, -1, (0, 1), "uint8"), np.float32(codes.view(ml_dtypes.float4_e2m1fn))


def mxfp4(*experts):
    codes, values = floats(*experts, 6, 64)
    scales = np.random.default_rng(1).integers(110, 140, (*experts, 6, 2))
    weight = np.ldexp(values, scales.repeat(32, -1) - 127)
    if experts:
        tensors = {"_blocks": codes.reshape(*scales.shape, 16), "_scales": np.uint8(scales)}
        return tensors, {"quant_method": "mxfp4"}, weight.swapaxes(1, 2)
    tensors = {"weight_packed": codes, "weight_scale": np.uint8(scales)}
    return tensors, compressed(type="float", group_size=32), weight


def nvfp4(is_modelopt=False):
    (codes, values), factor = floats(6, 64), np.float32([0.3])
    scales = np.random.default_rng(1).uniform(1, 400, (6, 4)).astype(ml_dtypes.float8_e4m3fn)
    wide = np.float32(scales).repeat(16, 1)
    if is_modelopt:
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": factor.reshape(())}
        return tensors, {"quant_method": "modelopt"}, values * (wide * factor)
    tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": factor}
    return tensors, compressed(type="float", group_size=16), values * (wide / factor)


def write(folder, tensors, config, module="up_proj", **others):
    folder.mkdir(exist_ok=True)
    named = {module + "." * (end[0] != "_") + end: each for end, each in tensors.items()}
    save_file(named, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config, **others}))
    return folder


def listed(folder):
    return dequantized(open_checkpoint(folder / "model.safetensors")[0], folder).tensors


MODELS = {
    "gptq": gptq(),
    "gptq, reordered": gptq(reordered=True),
    "gptq v2": gptq(layout="gptq_v2"),
    "gptq, symmetric": gptq(symmetric=True),
    "awq": awq(),
    "int4": int4(),
    "int4, symmetric": int4(symmetric=True),
    "mxfp4": mxfp4(),
    "gpt-oss": mxfp4(3),
    "nvfp4": nvfp4(),
    "modelopt": nvfp4(True),
}
RARER = {
    "gptq, by channel": gptq(group=64),
    "gptq, ragged": gptq(k=72, reordered=True),
    "gptq v2, symmetric": gptq(symmetric=True, layout="gptq_v2"),
    "int4, reordered": int4(reordered=True),
    "int4, with words that are not full": int4(5, 21, 21),
}


# Each compiles kernels.
QUICK = "gptq", "awq", "int4", "gpt-oss", "nvfp4"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else slow) for n in MODELS | RARER]
)
def test_each_scheme_gives_the_source_weight(tmp_path, name):
    tensors, config, weight = (MODELS | RARER)[name]
    with ac.open_tensors(write(tmp_path, tensors, config), dequantize=True) as found:
        assert [*found] == ["up_proj" if name == "gpt-oss" else "up_proj.weight"]
        (values,) = found.values()
        assert (values.shape, values.tobytes()) == (weight.shape, weight.tobytes())


@slow
@pytest.mark.parametrize("name", ["gptq, reordered", "awq", "int4", "gpt-oss", "nvfp4"])
def test_any_box_can_be_read(tmp_path, name):
    tensors, config, weight = MODELS[name]
    (tensor,) = listed(write(tmp_path, tensors, config)).values()
    for order, limit in ("C", 45), ("F", 100), (None, 30):
        blocks = Blocks(weight.shape, order, limit)
        for block, values in zip(blocks, tensor.read(blocks), strict=True):
            assert np.array_equal(values, weight[block])


@slow
def test_memory_is_that_of_a_block(tmp_path):
    tensors, config, weight = gptq(2048, 2048, 128, reordered=True)
    (tensor,) = listed(write(tmp_path, tensors, config)).values()
    blocks = Blocks(weight.shape, "C", 1 << 16)
    assert all(
        np.array_equal(n, weight[b]) for b, n in zip(blocks, tensor.read(blocks), strict=True)
    )
    tracemalloc.start()
    assert sum(each.size for each in tensor.read(blocks)) == weight.size
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 8


def test_the_command_hints_pairs_and_finds_one_wrong_code(tmp_path, capsys):
    tensors, config, weight = gptq()
    save_file({"up_proj.weight": weight.copy()}, source := tmp_path / "source.safetensors")
    line = ["diff", str(write(tmp_path / "a", tensors, config)), str(source)]
    assert (main(line), "try --dequantize" in capsys.readouterr().out) == (1, True)
    assert main([*line, "--dequantize"]) == 0
    tensors["qweight"][2, 5] ^= 0x100
    (row,) = ac.diff_all(write(tmp_path / "a", tensors, config), source, dequantize=True).rows
    assert (row.ok, row.report.mismatches, row.report.max_abs_index) == (False, 1, (5, 18))


def test_a_conv1d_keeps_its_axes_and_a_state_dict_needs_no_config(tmp_path):
    tensors, config, weight = MODELS["gptq"]
    write(tmp_path, tensors, config, "h.0.c_fc", model_type="gpt2")
    with ac.open_tensors(tmp_path, dequantize=True) as found:
        assert np.array_equal(found["h.0.c_fc.weight"], weight.T)
    tensors, _, weight = MODELS["int4"]
    assert ac.diff_all({"up": tensors}, {"up": {"weight": weight}}, dequantize=True).ok


GROUPS = np.arange(64, dtype="int32") // 16
ONES = np.ones(3, "float32")


@pytest.mark.parametrize(
    ("name", "changed", "said", "named"),
    [
        ("gptq", {"qweight": None}, {}, "'up_proj.qweight' is missing"),
        ("gptq", {"qzeros": None}, {}, "'up_proj.qzeros' is missing"),
        ("gptq", {"scales": None}, {}, "'up_proj.scales' is missing"),
        ("gptq", {"scales": ONES}, {}, "'up_proj.scales' does not have"),
        ("gptq", {"g_idx": GROUPS + 1}, {}, "names group 4, outside 0 to 3"),
        ("gptq", {"g_idx": GROUPS - 1}, {}, "names group -1"),
        ("gptq", {"g_idx": GROUPS // 2}, {}, "16 inputs in each group"),
        ("gptq", {"g_idx": GROUPS[:9]}, {}, "where the others need (64,)"),
        ("gptq", {"qzeros": np.zeros((4, 6), "int32")}, {"bits": 8}, "(gptq of 8 bits)"),
        ("gptq", {"qzeros": np.zeros((3, 3), "int32")}, {}, "where the others need (4, 3)"),
        ("gptq", {"weight": ONES}, {}, "also stored packed"),
        ("gptq", {}, {"bits": 3}, "has 4 bits, where config.json gives 3"),
        ("gptq", {}, {"group_size": 32}, "a scale for each 1x32"),
        ("gptq", {}, {"group_size": -1}, "a scale for each row"),
        ("gptq", {}, {"sym": True}, "not that of a symmetric"),
        ("gptq", {}, {"checkpoint_format": "marlin"}, "gptq in the marlin layout"),
        ("gptq", {}, {"is_marlin_format": True}, "marlin"),
        ("gptq", {}, {"quant_method": "auto-round"}, "auto-round"),
        ("gptq", {"g_idx": None}, {"quant_method": "awq", "checkpoint_format": None}, "for each"),
        ("gptq, symmetric", {}, {"checkpoint_format": "gptq_v2"}, "symmetric gptq_v2"),
        ("gptq, reordered", {"g_idx": None}, {}, "'up_proj.g_idx' is missing"),
        ("gptq, reordered", {}, {"desc_act": False}, "reorders the groups"),
        ("awq", {}, {"version": "gemv"}, "awq in the gemv layout"),
        ("awq", {}, {"quant_method": "gptq"}, "a scale for each"),
        ("int4", {"weight_zero_point": None}, {}, "that it is not symmetric"),
        ("int4", {}, compressed(symmetric=True, group_size=16), "that it is symmetric"),
        ("int4", {}, compressed(type="float", group_size=16), "of another type"),
        ("int4", {"weight_shape": np.int64([23, 64])}, {}, "is [23, 64]"),
        ("int4", {"weight_shape": np.int64([24, 32])}, compressed(num_bits=8), "of 8 bits"),
        ("int4", {}, {"format": "marlin-24"}, "marlin-24"),
        ("mxfp4", {"weight_scale": ONES}, {}, "as float32"),
        ("gpt-oss", {"_scales": None}, {}, "'up_proj_scales' is missing"),
        ("gpt-oss", {"_scales": np.ones((3, 6, 1), "uint8")}, {}, "a scale for each 1x32"),
        ("nvfp4", {"weight_global_scale": None}, {}, "weight_global_scale' is missing"),
        ("nvfp4", {"weight_global_scale": ONES}, {}, "has the shape (3,)"),
        ("nvfp4", {}, {"quant_method": "modelopt"}, "modelopt, with the tensors of NVFP4"),
        ("modelopt", {"weight_scale_2": None}, {}, "weight_scale_2' is missing"),
        ("modelopt", {"pre_quant_scale": ONES}, {}, "pre_quant_scale' beside it"),
    ],
)
def test_what_does_not_fit_is_an_error(tmp_path, capsys, name, changed, said, named):
    tensors, config, _ = MODELS[name]
    tensors = {end: each for end, each in (tensors | changed).items() if each is not None}
    write(tmp_path, tensors, config | said)
    assert main(["diff", str(tmp_path), str(tmp_path), "--dequantize"]) == 2
    assert named in capsys.readouterr().err
