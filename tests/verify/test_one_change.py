"""One thing at a time is changed in a file of each format, and the verdict is never a bare OK."""

import copy
import json
import random
import shutil

import gguf
import h5py
import numpy as np
import onnx
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file

import akg_compare as ac
from tests.backends import RUNS_ALL

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def model_of(rng):
    draw = np.random.default_rng(rng.randrange(2**32)).standard_normal
    # From an optimiser's second moments to logits.
    scales = {f"layer.{n}.w": 10.0 ** rng.randint(-9, 3) for n in range(4)}
    tensors = {name: (draw((4, 8)) * scale).astype("float32") for name, scale in scales.items()}
    return {"tensors": tensors, "string": "relu", "setting": 10_000}


def as_torch(model):
    tensors = {name: torch.tensor(each) for name, each in model["tensors"].items()}
    return tensors | {"act": model["string"], "theta": model["setting"]}


def write_npz(path, model):
    np.savez(path, **model["tensors"], act=model["string"], theta=model["setting"])


def write_npy(path, model):
    path.mkdir()
    for name, each in model["tensors"].items():
        (path / name).mkdir()
        np.save(path / name / "weights.npy", each)
    write_config(path, model)


def write_safetensors(path, model):
    save_file(model["tensors"], path, {"act": model["string"], "theta": str(model["setting"])})


def write_config(path, model):
    config = {"hidden_act": model["string"], "rope_theta": model["setting"]}
    (path / "config.json").write_text(json.dumps(config))


def write_shards(path, model):
    path.mkdir()
    places = {name: f"model-{n:05}-of-00004.safetensors" for n, name in enumerate(model["tensors"])}
    for name, shard in places.items():
        save_file({name: model["tensors"][name]}, path / shard)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    write_config(path, model)


def write_dcp(path, model):
    dcp.save(as_torch(model), storage_writer=dcp.FileSystemWriter(path, single_file_per_rank=False))


def write_gguf(path, model):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_string("llama.activation", model["string"])
    writer.add_rope_freq_base(model["setting"])
    for name, each in model["tensors"].items():
        writer.add_tensor(name, each)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_hdf5(path, model):
    with h5py.File(path, "w") as file:
        for name, each in model["tensors"].items():
            file.create_dataset(name, data=each).attrs["scale_factor"] = model["setting"]
        file["act"] = model["string"]


def write_onnx(path, model):
    make, weights = onnx.helper, model["tensors"]
    nodes = [make.make_node("Sum", [*weights], ["sum"])]
    nodes += [make.make_node(model["string"].title(), ["sum"], ["y"])]
    held = [onnx.numpy_helper.from_array(each, name) for name, each in weights.items()]
    result = make.make_tensor_value_info("y", onnx.TensorProto.FLOAT, (4, 8))
    whole = make.make_model(make.make_graph(nodes, "model", [], [result], held))
    make.set_model_props(whole, {"theta": str(model["setting"])})
    onnx.save(whole, path)


WRITERS = {
    "model.npz": write_npz,
    "arrays": write_npy,
    "model.safetensors": write_safetensors,
    "sharded": write_shards,
    "model.pt": lambda path, model: torch.save(as_torch(model), path),
    "legacy.pt": lambda path, model: torch.save(
        as_torch(model), path, _use_new_zipfile_serialization=False
    ),
    "distributed": write_dcp,
    "model.gguf": write_gguf,
    "model.h5": write_hdf5,
    "model.onnx": write_onnx,
}


def changes_of(model, rng):
    """Yields each change's name, and the model with it."""

    def with_tensor(change):
        own, name = copy.deepcopy(model), rng.choice([*model["tensors"]])
        change(own["tensors"], name)
        return own

    def flip_largest(tensors, name):
        tensors[name].flat[np.abs(tensors[name]).argmax()] *= -1

    yield "a value", with_tensor(flip_largest)
    yield "a wiped tensor", with_tensor(lambda tensors, name: tensors[name].fill(0))
    yield "a name", with_tensor(lambda tensors, n: tensors.update({n + "x": tensors.pop(n)}))
    yield "a lost tensor", with_tensor(dict.pop)
    yield "a string", model | {"string": rng.choice(["gelu", "selu", "tanh"])}
    yield "a setting", model | {"setting": rng.randrange(10_001, 10**6)}


def damages_of(path, rng):
    """Yields each damage to the files, while it lasts."""
    shards = sorted(n for n in path.rglob("*") if n.suffix in (".safetensors", ".distcp", ".npy"))
    file = rng.choice(shards) if path.is_dir() else path
    content = file.read_bytes()
    damages = {"a cut": content[: len(content) // 2], "more bytes": content + rng.randbytes(99)}
    if path.is_dir():
        others = [each.read_bytes() for each in shards if each != file]
        damages |= {"another shard": rng.choice(others), "a lost shard": None}
    for name, damaged in damages.items():
        file.unlink()
        if damaged is not None:
            file.write_bytes(damaged)
        yield name
    file.write_bytes(content)


def is_bare_ok(actual, expected, **options):
    try:
        result = ac.diff_all(actual, expected, **options)
    except ac.FormatError:
        return False
    return result.ok and "settings differ" not in result.summary()


@pytest.mark.parametrize("seed", range(20 if RUNS_ALL else 2))
@pytest.mark.parametrize("name", WRITERS)
def test_no_change_gets_a_bare_ok(tmp_path, name, seed):
    def written(folder, model):
        shutil.rmtree(tmp_path / folder, ignore_errors=True)
        (tmp_path / folder).mkdir()
        WRITERS[name](tmp_path / folder / name, model)
        return tmp_path / folder / name

    rng = random.Random(f"{name} {seed}")
    model = model_of(rng)
    expected, twin = written("expected", model), written("twin", model)
    assert is_bare_ok(twin, expected, exact=True)
    for change, changed in changes_of(model, rng):
        actual = written("actual", changed)
        assert not is_bare_ok(actual, expected), change
        # Zeros give the default atol no scale, so tiny values pass against them, with a warning.
        is_warned = change == "a wiped tensor" and ac.diff_all(expected, actual).warnings
        assert is_warned or not is_bare_ok(expected, actual), change
        assert not ac.diff_all(actual, expected, exact=True).ok, change
    for damage in damages_of(twin, rng):
        assert not is_bare_ok(twin, expected), damage
        assert not is_bare_ok(expected, twin), damage
