"""What files hold beside their tensors is named in the verdict, or makes it INCOMPLETE."""

import json
import zipfile

import gguf
import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

import akg_compare as ac
from tests.verify.formats import test_gguf
from tests.verify.formats.test_gguf import interleaved, weights

W = weights(8, 32)
MODEL, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def sides(tmp_path):
    for side in "ab":
        (tmp_path / side).mkdir()
    return tmp_path / "a", tmp_path / "b"


def model(folder, config, tensors=None, name="config.json"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(
        config if isinstance(config, bytes) else json.dumps(config).encode()
    )
    save_file(tensors or {EMBEDDING: W}, folder / MODEL)
    return folder


def assert_settings(one, other, *names):
    result = ac.diff_all(one, other)
    assert (result.verdict, {*result.settings}) == ("OK", {*names})
    assert ac.diff_all(one, other, exact=True).ok == (not names)
    assert ac.diff_all(one, other, exact=True, exclude=names).ok


def assert_incomplete(one, other, name):
    result = ac.diff_all(one, other)
    assert (result.verdict, name in str(result)) == ("INCOMPLETE", True)
    assert ac.diff_all(one, other, exclude=name).ok


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | parameters}


@pytest.mark.parametrize(
    ("one", "other", "names"),
    [
        ({"rope_theta": 1e4, "n": 1}, {"rope_theta": 5e5, "n": 1.0}, ["rope_theta"]),
        ({"text_config": {"act": "relu"}}, {"text_config": {"act": "gelu"}}, ["text_config.act"]),
        ({"rope_scaling": None}, {"rope_scaling": {"factor": 8}}, ["rope_scaling"]),
        ({"layers": [{"n": 1}]}, {"layers": [{"n": 1}, {"n": 2}]}, ["layers"]),
        ({"rope_theta": 1e4, "rope_scaling": None}, rope(), []),
        ({"rope_theta": 5e5}, rope(), ["rope_theta"]),
        (rope(rope_type="yarn"), rope(), ["rope_scaling"]),
        ({"drop_path": 0.1}, {"drop_path": 0.2}, ["drop_path"]),
        ({"version": "gemm"}, {"version": "gemv"}, ["version"]),
        ({"model_version": "1.0.0"}, {"model_version": "2.0.0"}, ["model_version"]),
        *(
            ({key: "4.1.0", "vision": {key: "4.1.0"}}, {key: "5.0.0", "vision": {key: "5.0.0"}}, [])
            for key in ("_name_or_path", "transformers_version", "_diffusers_version")
        ),
    ],
)
def test_config(sides, one, other, names):
    a, b = model(sides[0], one), model(sides[1], other)
    assert_settings(a, b, *names)
    assert_settings(a / MODEL, b, *names)


def test_the_configs_of_parts_and_adapters(sides):
    for number, side in enumerate(sides):
        model(side, {"scheduler": ["a", "B"]}, name="model_index.json")
        model(side, {"beta": number}, name="scheduler/scheduler_config.json")
        model(side, {"mean": number}, name="1_Pooling/config.json")
        model(side, [{"path": ""}, {"path": "1_Pooling"}], name="modules.json")
        lora = {"lora_alpha": number, "target_modules": ["q", "v"][:: 1 - 2 * number]}
        model(side, lora, name="adapter_config.json")
    parts = "scheduler/scheduler_config.beta", "1_Pooling/mean"
    assert_settings(*sides, *parts, "adapter_config.lora_alpha")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_config_in_another_encoding(sides, encoding):
    a = model(sides[0], '{"model_type": "é",\r\n"n": 1}\r\n'.encode(encoding))
    b = model(sides[1], {"model_type": "é", "n": 2}, {EMBEDDING: W, "lm_head.weight": W})
    assert_settings(a, b, "n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b'{"model_type": "x",}', "JSON"),
        (b'{"model_type": "\xe9"}', "decode"),
        (b"[]", "no JSON object"),
        (b'{"a":' * 99 + b"1" + b"}" * 99, "64 deep"),
    ],
)
def test_a_damaged_config(sides, content, cause):
    a, b = model(sides[0], content), model(sides[1], {})
    assert_incomplete(a, b, "config.json")
    assert cause in ac.diff_all(a, b).uncompared["config.json"]
    assert ac.diff_all(a, model(b, content)).ok
    tied = ac.diff_all(a, {EMBEDDING: W, "lm_head.weight": W}, include="*.weight")
    assert "config.json cannot be read, so it ties no weights" in str(tied)


def test_the_metadata_of_each_shard(sides):
    for number, side in enumerate(sides):
        notes = {"format": str(number), "run": json.dumps({"out_dir": str(side), "lr": number})}
        save_file({"v": W}, side / "1.safetensors", notes | {"act": str(number)})
        save_file({"w": W}, side / "2.safetensors", {"act": "relu"})
        places = {"v": "1.safetensors", "w": "2.safetensors"}
        (side / INDEX).write_text(json.dumps({"weight_map": places}))
    assert_settings(*sides, "__metadata__.act", "__metadata__.run.lr")


def test_a_stale_index_gives_way_to_the_whole_file(sides):
    shard = "model-00001-of-00001.safetensors"
    for side in sides:
        (model(side, {}) / INDEX).write_text(json.dumps({"weight_map": {EMBEDDING: shard}}))
    assert ac.diff_all(sides[0], {EMBEDDING: W}).ok
    for side in sides:
        save_file({EMBEDDING: -W}, side / shard)
    result = ac.diff_all(sides[0], {EMBEDDING: W})
    assert (result.ok, shard in result.notes()["skipped"]) == (True, True)
    model(sides[0], {}, {EMBEDDING: -W})
    assert ac.diff_all(*sides).verdict == "DIFFERENT"


@pytest.mark.parametrize(
    "name", ["pytorch_model.bin", "model.fp16.safetensors", "onnx/model.onnx", "optimizer.pt"]
)
def test_a_file_that_both_sides_skip_must_have_equal_bytes(sides, name):
    a, b = (model(side, b"one", name=name) for side in sides)
    assert ac.diff_all(a, b).ok
    assert_incomplete(a, model(b, b"two", name=name), name)
    assert not ac.diff_all(ac.open_tensors(a), ac.open_tensors(b)).ok


def write_gguf(path, tensors, values, architecture="llama", **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in values.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


METADATA = {
    "llama.rope.freq_base": (1e4, 5e5),
    "tokenizer.chat_template": ("x" * 999 + "a", "x" * 999 + "b"),
    "tokenizer.ggml.tokens": (["a", "bc"], ["ab", "c"]),
    "tokenizer.ggml.scores": ([0.5] * 2000, [0.5] * 1999 + [1.5]),
    "tokenizer.ggml.add_bos_token": (True, False),
    "nested": ([[1], [2]], [[1], [3]]),
}


@pytest.mark.parametrize("key", METADATA)
def test_gguf_metadata(tmp_path, key):
    values = {name: pair[0] for name, pair in METADATA.items()}
    a = write_gguf(tmp_path / "a.gguf", {"w": W}, values | {"quantize.imatrix.file": "a"})
    values |= {key: METADATA[key][1], "quantize.imatrix.file": "b"}
    b = write_gguf(tmp_path / "b.gguf", {"w": W}, values, endianess=gguf.GGUFEndian.BIG)
    assert_settings(a, b, key)


def test_gguf_metadata_meets_the_config_of_its_source(sides):
    values = {"llama.rope.freq_base": 283461213.0, "llama.attention.layer_norm_rms_epsilon": 1e-5}
    a = write_gguf(sides[0] / "a.gguf", {"token_embd.weight": W}, values)
    config = {"rope_theta": 283461213, "rms_norm_eps": 1e-5}
    assert_settings(a, model(sides[1], config))
    assert_settings(model(sides[1], config), sides[0])
    assert_settings(a, model(sides[1], config | {"rope_theta": 1e4}), "rope_theta")
    assert "is 1e-05, expected" in str(ac.diff_all(a, model(sides[1], {"rms_norm_eps": 1e-6})))
    scaled = model(sides[1], config | {"rope_scaling": {"rope_type": "llama3"}})
    assert_settings(a, scaled, "rope_scaling")
    write_gguf(a, {"token_embd.weight": W, "rope_freqs.weight": W[0]}, values)
    assert_settings(a, scaled)


@pytest.mark.parametrize("architecture", ["granite", "granitemoe"])
def test_heads_by_block(tmp_path, architecture):
    def compared(*heads, counts=(1, 2)):
        stored = {f"blk.{n}.attn_k.weight": interleaved(W, each) for n, each in enumerate(heads)}
        values = {"head_count": 4, "head_count_kv": list(counts)}
        values = {f"{architecture}.attention.{key}": n for key, n in values.items()}
        source = {f"model.layers.{n}.self_attn.k_proj.weight": W for n in range(2)}
        return ac.diff_all(write_gguf(tmp_path / "a.gguf", stored, values, architecture), source)

    assert compared(1, 2).ok
    assert not any(row.ok for row in compared(4, 4).rows)
    with pytest.raises(ac.FormatError, match="heads"):
        compared(1, 2, counts=[1])


def test_a_conversion_that_is_unknown(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"token_embd.weight": W}, {}, "deepseek2")
    assert_incomplete(path, {EMBEDDING: W}, "conversion")


@pytest.mark.parametrize("store", [np.array, test_gguf.q8])
def test_leading_axes_that_llama_cpp_drops(tmp_path, store):
    a = test_gguf.write(tmp_path / "a.gguf", {"w": store(W[:1])})
    b = test_gguf.write(tmp_path / "b.gguf", {"w": store(W[0])})
    assert ac.diff_all(a, b, exact=True).ok
    assert ac.diff_all({"w": W[None, :1]}, b, min_snr=30).ok
    assert not ac.diff_all(b, {"w": W[1:2]}, min_snr=30).ok
    assert not ac.diff_all(b, {"w": W[:1].T}, min_snr=30).ok


def write_hdf5(path, change=lambda file: None, **options):
    with h5py.File(path, "w", **options) as file:
        file["g/w"], file["g/v"] = W, W
        change(file)
    return path


@pytest.mark.parametrize("place", ["", "g", "g/w"])
@pytest.mark.parametrize(
    "values",
    [
        (0.1, [0.1], 0.2),
        ("K", np.bytes_("K"), "°C"),
        (["a", "b"], np.array(["a", "b"], "S"), ["a", "c"]),
        (np.zeros(2000, "<f4"), np.zeros(2000, ">f4"), np.ones(2000, "<f4")),
        (1j, 1j, 2j),
        tuple(np.array((1, n), "i1,f4") for n in (1, 1, 2)),
        (h5py.Empty("f4"), h5py.Empty("f4"), 1),
    ],
)
def test_hdf5_attributes(tmp_path, place, values):
    a, same, other = (
        write_hdf5(tmp_path / f"{n}.h5", lambda file, v=v: file[f"/{place}"].attrs.update(x=v))
        for n, v in enumerate(values)
    )
    assert not ac.diff_all(a, same).settings
    assert [*ac.diff_all(a, other).settings] == [f"{place}@x"]


def test_hdf5_scales_types_and_links(tmp_path):
    def notes(number):
        def change(file):
            file["type"], file["lost"] = np.dtype(f"i{number}"), h5py.SoftLink(f"/{number}")
            file.create_dataset("e", (1,), h5py.enum_dtype({"on": number}))
            file.attrs["axis"] = file["g/w" if number == 1 else "g/v"].ref
            file["g/w"].attrs.update({"scale_factor": 0.5} if number == 1 else {})

        return write_hdf5(tmp_path / f"{number}.h5", change)

    assert_settings(notes(1), notes(2), "type", "lost", "e@enum", "@axis", "g/w@scale_factor")


@pytest.mark.parametrize("dtype", [h5py.ref_dtype, h5py.regionref_dtype])
def test_hdf5_references(tmp_path, dtype):
    def cells(name, first):
        def change(file):
            cell = file.create_dataset("cell", (2,), dtype)
            is_region = dtype is h5py.regionref_dtype
            cell[0] = file["g/w"].regionref[first:] if is_region else file["g"]["wv"[first]].ref

        return write_hdf5(tmp_path / name, change)

    assert ac.diff_all(cells("a.h5", 0), cells("b.h5", 0)).ok
    assert not ac.diff_all(cells("a.h5", 0), cells("b.h5", 1)).ok


def write_keras(path, layer=None, asset="a"):
    inner = write_hdf5(path.with_suffix(".h5"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", json.dumps({"date_saved": str(path)}))
        archive.writestr("config.json", json.dumps({"layers": [layer or {}]}))
        archive.write(inner, "model.weights.h5")
        archive.writestr("assets/words.txt", asset)
    return path


def test_keras_archives(tmp_path):
    layer = {"name": "dense", "activation": "relu", "shared_object_id": 1}
    a, b = write_keras(tmp_path / "a.keras", layer), tmp_path / "b.keras"
    assert_settings(a, write_keras(b, layer | {"name": "dense_1", "shared_object_id": 2}))
    write_keras(b, layer | {"activation": "gelu"})
    assert_settings(a, b, "model_config.layers.0.activation")
    assert_incomplete(a, write_keras(b, layer, "b"), "assets/words.txt")


WRITERS = {
    "npz": lambda path: np.savez(path, w=W),
    "gguf": lambda path: test_gguf.write(path, {"w": W[0, :3], "v": W}),
    "h5": write_hdf5,
    "hdf5": lambda path: write_hdf5(path, libver="latest", userblock_size=512),
    "keras": write_keras,
}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("is_joined", [False, True])
def test_bytes_outside_the_structure(tmp_path, suffix, is_joined):
    a, b = tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"
    WRITERS[suffix](a)
    b.write_bytes(a.read_bytes() + (a.read_bytes() if is_joined else b"more"))
    assert_incomplete(a, b, "extra-bytes")
    assert ac.diff_all(b, b).ok


@pytest.mark.parametrize("suffix", ["npy", "safetensors"])
def test_formats_that_refuse_more_bytes(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    np.save(path, W) if suffix == "npy" else save_file({"w": W}, path)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(ac.FormatError, match=path.name):
        ac.diff_all(path, path)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("suffix", "name"),
    [("npz", "notes.txt"), ("npz", "w.npy"), ("npz", "x/"), ("keras", "model.weights.h5")],
)
def test_members_that_are_refused(tmp_path, suffix, name):
    WRITERS[suffix](path := tmp_path / f"a.{suffix}")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(name, "text")
    with pytest.raises(ac.FormatError, match=path.name):
        ac.diff_all(path, path)
