"""Model folders: every file of weights is read, skipped by name, or fails the run."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from akg_compare.cli import main
from akg_compare.verify.formats import checkpoint
from akg_compare.verify.formats.file_names import choose, is_copy
from akg_compare.verify.formats.folder import MAX_DEPTH
from akg_compare.verify.formats.tensors import Listing

MODEL = "model.safetensors"
DENSE = "2_Dense/model.safetensors"
ADAPTER = "adapter_model.safetensors"
MODULES = [{"path": ""}, {"path": "1_Pooling"}, {"path": "./2_Dense/"}]


def weights(name="w", value=1):
    return save({name: np.full(2, value, np.float32)})


def index(**shard_of):
    return {"weight_map": shard_of}


def write(sides, names="", contents=None):
    """Only safetensors files are sound, so a run that opens any other fails."""
    files = {name: weights() if name.endswith(".safetensors") else b"?" for name in names.split()}
    for side in sides:
        for name, content in (files | (contents or {})).items():
            path = Path(side, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            is_raw = isinstance(content, bytes)
            path.write_bytes(content if is_raw else json.dumps(content).encode())


@pytest.fixture
def diff(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*options, sides=("a", "b"), status):
        got = main(["diff", *sides, *options, "--json"])
        out, err = capsys.readouterr()
        assert got == status, out + err
        if status == 2:
            return err
        result = json.loads(out)
        assert result["ok"] == (status == 0)
        return result | {"rows": {row["name"]: row["status"] for row in result["tensors"]}}

    return run


def on_both(names):
    return sorted(f"{side}/{name}" for side in "ab" for name in names.split())


@pytest.mark.parametrize("manifest", [{}, {"modules.json": MODULES}])
@pytest.mark.parametrize("subfolder", ["2_Dense", "1_Router/query/Dense"])
def test_a_difference_in_a_subfolder(diff, manifest, subfolder):
    write("ab", f"{MODEL} {subfolder}/{MODEL}", manifest)
    write("b", contents={f"{subfolder}/{MODEL}": weights(value=2)})
    result = diff(status=1)
    assert result["rows"] == {f"{subfolder}/w": "different", "w": "same"}
    assert (result["read"], result["unread"]) == (on_both(f"{MODEL} {subfolder}/{MODEL}"), [])


@pytest.mark.parametrize(
    "manifest",
    [
        {"modules.json": MODULES},
        {"modules.json": b"\xef\xbb\xbf" + json.dumps(MODULES).encode()},
        {"model_index.json": {"_class_name": "P", "2_Dense": ["a", "B"], "vae": [None, None]}},
    ],
)
def test_a_named_subfolder_is_read_even_on_one_side(diff, manifest):
    write("ab", MODEL)
    write("a", DENSE)
    result = diff(status=1)
    assert (result["rows"], result["unread"]) == ({"w": "same"}, [f"a/{DENSE}"])
    write("a", contents=manifest)
    for other in "b", f"b/{MODEL}":
        result = diff(sides=("a", other), status=1)
        assert result["rows"] == {"2_Dense/w": "only_actual", "w": "same"}
        assert result["unread"] == []


def test_a_named_subfolder_is_read_whatever_it_is_called(diff):
    write("ab", f"{MODEL} original/{MODEL}", {"modules.json": [{"path": "original"}]})
    assert list(diff(status=0)["rows"]) == ["original/w", "w"]


@pytest.mark.parametrize(
    ("read", "skipped"),
    [
        (MODEL, "pytorch_model.bin tf_model.h5 flax_model.msgpack rust_model.ot 64-8bits.tflite"),
        (MODEL, "pytorch_model.bin.index.json pytorch_model_00001-of-00002.bin model.pth.tar"),
        (MODEL, "onnx/model_O1.onnx onnx/decoder_model.onnx_data openvino/openvino_model.bin"),
        (MODEL, "coreml/fill-mask/float32_model.mlpackage/Data/weights/weight.bin"),
        (MODEL, "consolidated.safetensors original/consolidated.00.pth model-Q4_K_M.gguf"),
        (MODEL, "optimizer.pt scheduler.pt training_args.bin rng_state_0.pth scaler.pt"),
        (MODEL, f"checkpoint-5/{MODEL} checkpoint-5/{DENSE} global_step5/mp_rank_00.pt"),
        (MODEL, f".draft.safetensors .cache/{MODEL}"),
        ("x.safetensors", "x.fp16.safetensors x-bf16.safetensors x.bin"),
        ("x.safetensors", "x.safetensors.index.fp16.json x.fp16-00001-of-00002.safetensors"),
        ("x.safetensors", "x.safetensors.fp16.index.json x-00001-of-00002.fp16.safetensors"),
        ("model.fp16.safetensors", "pytorch_model.bin"),
        (f"checkpoint-500.safetensors ema/{MODEL}", "optimizer.pt"),
        (MODEL, "checkpoint-500.safetensors"),
        ("optimizer.safetensors", ""),
        (MODEL, "tokenizer.pkl runs/events.pb vocab.pt model_config.pkl logs/a.pkl sampler.bin"),
        (MODEL, "model.pt.gz model.ort"),
        (
            f"unet/diffusion_pytorch_model.safetensors text_encoder/{MODEL}",
            "unet/diffusion_flax_model.msgpack unet/openvino_model.bin text_encoder/model.onnx",
        ),
    ],
)
def test_files_that_are_skipped(diff, read, skipped):
    write("ab", f"{read} {skipped} config.json ._{MODEL} .git/annex/{MODEL}")
    result = diff(status=0)
    assert result["read"] == on_both(read)
    assert result["unread"] == result["skipped"] == on_both(skipped)


@pytest.mark.parametrize(
    ("read", "missed"),
    [
        (MODEL, "model.ema.safetensors model_2.safetensors model_f1.pt"),
        (MODEL, "model_head.pkl mmproj.gguf head.onnx HEAD.H5 best.pth.tar"),
        (MODEL, "model-00002-of-00002.safetensors"),
        (MODEL, "a.th a.tar a.ort a.sft a.params a.pdema a.weights a.t7 a.caffemodel a.mat a.hdf"),
        (MODEL, "a.pt.gz a.pth.zip model.ckpt-100 best_model.zip"),
        (MODEL, "sampler.safetensors tokenizer.safetensors speech_tokenizer.pt logs/model.joblib"),
        (MODEL, "vision/model.tflite vision/openvino_model.bin"),
        (MODEL, "heads/left.safetensors heads/right.safetensors"),
        (DENSE, "left.safetensors right.safetensors"),
        ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.non_ema.safetensors"),
    ],
)
def test_files_that_fail_the_run_unless_excluded(diff, read, missed):
    write("ab", f"{read} {missed}")
    result = diff(status=1)
    assert set(result["rows"].values()) == {"same"}
    assert (result["read"], result["unread"]) == (on_both(read), on_both(missed))
    assert result["skipped"] == []
    excused = diff(*(f"--exclude={name}" for name in missed.split()), status=0)
    assert excused["skipped"] == on_both(missed)


@pytest.mark.parametrize(
    ("name", "shards"),
    [
        (f"{MODEL}.index.json", [MODEL]),
        (f"{MODEL}.index.json", [MODEL, "./mtp.safetensors"]),
        (f"{MODEL}.index.json", [f"{MODEL}-0000{n}-of-00002.safetensors" for n in (1, 2)]),
        (f"{MODEL}.index.json", ["shards/1.safetensors"]),
        ("x.safetensors.index.fp16.json", [f"x.fp16-0000{n}-of-00002.safetensors" for n in (1, 2)]),
    ],
)
def test_an_index_and_its_shards_are_read_once(diff, name, shards):
    shard_of = {f"w{number}": shard for number, shard in enumerate(shards)}
    write("ab", contents={shard: weights(tensor) for tensor, shard in shard_of.items()})
    write("ab", contents={name: index(**shard_of)})
    result = diff(status=0)
    assert list(result["rows"]) == list(shard_of)
    assert result["read"] == on_both(" ".join([name, *map(os.path.normpath, shards)]))
    assert result["unread"] == []


def test_shards_beside_the_whole_file(diff):
    shard = "model-00001-of-00001.safetensors"
    write("ab", f"{MODEL} {shard}", {f"{MODEL}.index.json": index(w=shard)})
    assert sorted(diff(status=0)["skipped"]) == on_both(f"{shard} {MODEL}.index.json")
    write("b", contents={shard: weights(value=2)})
    assert sorted(diff(status=1)["skipped"]) == on_both(f"{MODEL}.index.json")


def test_options_see_the_subfolder_in_the_name(diff):
    write("ab", f"{MODEL} {DENSE}")
    write("b", contents={MODEL: weights(value=2)})
    assert list(diff("--include", "2_Dense/*", status=0)["rows"]) == ["2_Dense/w"]
    assert list(diff("--exclude", "*model*", status=1)["rows"]) == ["w", "2_Dense/w"]
    assert diff("--strip-prefix", "2_", status=1)["rows"]["Dense/w"] == "same"


def test_a_damaged_subfolder_is_an_error_unless_excluded(diff):
    write("ab", f"{MODEL} data/train.bin")
    assert "a/data/train.bin is cut off" in diff(status=2)
    assert diff("--exclude", "data/*", status=0)["skipped"] == on_both("data/train.bin")


def test_tensors_without_names_take_those_of_their_files(diff):
    for path in "a/top", "a/head/w", "b/head/w":
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.ones(2, np.float32))
    assert diff(status=1)["rows"] == {"top": "only_actual", "head/w": "same"}


def test_two_tensors_of_one_name(diff):
    write("ab", DENSE, {MODEL: weights("2_Dense/w")})
    assert f"a/{DENSE} holds a second '2_Dense/w'" in diff(status=2)


@pytest.mark.parametrize(
    "files", ["model.msgpack", "a.onnx b.onnx", f"checkpoint-5/{MODEL} optimizer.pt"]
)
def test_nothing_to_read(diff, files):
    write("ab", files)
    error = diff(status=2)
    assert all(file in error for file in files.split())


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("modules.json", b'[{"pa', "not a JSON file"),
        ("modules.json", [{"name": "0"}], "does not list subfolders"),
        ("modules.json", [{"path": None}], "does not list subfolders"),
        ("modules.json", [{"path": "../b"}], "not in its folder"),
        ("model_index.json", ["unet"], "does not list subfolders"),
        ("model_index.json", {"/unet": ["a", "B"]}, "not in its folder"),
    ],
)
def test_a_bad_list_of_subfolders(diff, name, content, cause):
    write("ab", MODEL)
    write("b", contents={name: content})
    error = diff(status=2)
    assert f"b/{name}" in error
    assert cause in error


def test_links_are_followed_unless_they_lead_back_up(diff):
    write("ab", MODEL)
    write(["store"], contents={"blob": weights()})
    write("b", contents={DENSE: weights(value=2)})
    Path("store", MODEL).symlink_to("blob")
    Path("a/2_Dense").symlink_to("../store")
    for link, target in ("a/here", "."), ("a/up", ".."), ("store/back", "../a"), ("a/me", "me"):
        Path(link).symlink_to(target)
    result = diff(status=1)
    assert (result["rows"], result["unread"]) == ({"2_Dense/w": "different", "w": "same"}, [])


def test_the_nesting_limit(diff):
    write("ab", "d/" * MAX_DEPTH + MODEL)
    assert list(diff(status=0)["rows"]) == ["d/" * MAX_DEPTH + "w"]
    write("ab", "d/" * (MAX_DEPTH + 1) + MODEL)
    assert f"over {MAX_DEPTH} folders deep" in diff(status=2)


def test_a_folder_that_cannot_be_listed(diff, monkeypatch):
    write("ab", f"{MODEL} locked/{MODEL}")
    iterdir = Path.iterdir

    def refuse(path):  # File modes do not stop root.
        if path.name == "locked":
            raise PermissionError(13, "Permission denied", str(path))
        return iterdir(path)

    monkeypatch.setattr(Path, "iterdir", refuse)
    assert diff(status=1)["unread"] == on_both("locked")
    assert diff("--exclude", "locked/*", status=0)["skipped"] == on_both("locked")
    assert "a/locked: Permission denied" in diff(sides=("a/locked", "b"), status=2)


def test_an_adapter_is_read_alone_or_where_both_sides_have_one(diff):
    write("abc", contents={ADAPTER: weights("lora_A")})
    assert diff(status=0)["rows"] == {"lora_A": "same"}
    write("abd", MODEL)
    write("b", contents={ADAPTER: weights("lora_A", 2)})
    assert diff(status=1)["rows"] == {"lora_A": "different", "w": "same"}
    assert diff("--exclude", ADAPTER, status=0)["skipped"] == on_both(ADAPTER)
    assert diff("--exclude", MODEL, status=1)["rows"] == {"lora_A": "different"}
    assert diff(sides="ac", status=1)["rows"] == {"w": "only_actual", "lora_A": "same"}
    result = diff(sides="ad", status=1)
    assert (result["rows"], result["unread"]) == ({"w": "same"}, [f"a/{ADAPTER}"])


@pytest.mark.parametrize(
    ("chosen", "copies", "others"),
    [
        ("x.bin", "x.gguf x.onnx x.h5 x.keras x.weights.h5", "y.gguf"),
        ("x.npz", "", "model.gguf model.onnx tf_model.h5.index.json model.weights.json"),
        ("x-f16.gguf", "x-Q4_0.gguf x-IQ4_XS.gguf x-UD-Q4_K_XL.gguf", "mmproj-x-f16.gguf"),
        ("x-Q8_0-00001-of-00002.gguf", "", "x-Q8_0-00002-of-00002.gguf"),
        (
            "model.onnx",
            "tf_model.h5 onnx/model_O2.onnx onnx/model.onnx",
            "head.h5 onnx/vision.onnx",
        ),
        (
            "onnx/model.onnx",
            "onnx/model_q4f16.onnx onnx/model_qint8_arm64.onnx",
            "onnx/a.onnx_data",
        ),
        ("tf_model.h5", "flax_model.msgpack", ""),
        ("tf_model.h5.index.json", "", "tf_model-00001-of-00002.h5"),
        (None, "", "x-Q4_0.gguf x-Q8_0.gguf"),
        (None, "", "onnx/encoder_model.onnx onnx/decoder_model.onnx"),
        (None, "", "left.safetensors right.safetensors model.gguf"),
    ],
)
def test_converted_models_are_the_last_resort(chosen, copies, others):
    files = sorted(f"{chosen or ''} {copies} {others}".split())
    assert choose(files) == chosen
    if chosen:
        assert [n for n in files if n != chosen and is_copy(n, [chosen])] == sorted(copies.split())


@pytest.mark.parametrize(
    ("config", "is_tied"),
    [
        ({"tie_word_embeddings": True}, True),
        ({"model_type": "gpt2"}, True),
        ({"model_type": "llama", "tie_word_embeddings": False}, False),
        ({"model_type": "llava", "text_config": {"tie_word_embeddings": False}}, False),
        ([], False),
    ],
)
@pytest.mark.parametrize(
    ("stored", "head"),
    [
        ("model.embed_tokens.weight", "lm_head.weight"),
        ("transformer.wte.weight", "lm_head.weight"),
        ("bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"),
    ],
)
def test_weights_that_the_config_ties(diff, config, is_tied, stored, head):
    write("a", contents={f"text/{MODEL}": weights(stored), "text/config.json": config})
    for value, status in (1, "same"), (2, "different"):
        both = {stored: np.ones(2, np.float32), head: np.full(2, value, np.float32)}
        write("b", contents={f"text/{MODEL}": save(both)})
        rows = diff(status=int(not is_tied or value == 2))["rows"]
        head_status = status if is_tied else "only_expected"
        assert rows == {f"text/{stored}": "same", f"text/{head}": head_status}


@pytest.mark.parametrize("manifest", [{}, {f"{MODEL}.index.json": index(w=MODEL)}])
def test_weights_that_the_header_ties(diff, manifest):
    ones = np.ones(2, np.float32)
    write(
        "a", contents={MODEL: save({"w": ones}, {"x": "w", "note": "text", "bias": "w"})} | manifest
    )
    write("b", contents={MODEL: save({"w": ones, "x": ones, "note": ones, "bias": ones})})
    untied = dict.fromkeys(("note", "bias"), "only_expected")
    assert diff(status=1)["rows"] == {"w": "same", "x": "same"} | untied


def test_the_config_ties_a_file_that_is_named_and_its_ties_are_guesses(diff):
    stored, head = "model.embed_tokens.weight", "lm_head.weight"
    files = dict.fromkeys((MODEL, "other.safetensors"), weights(stored))
    files |= {f"{MODEL}.index.json": index(**{stored: MODEL}), "config.json": {"model_type": "x"}}
    write(["a/text"], contents=files)
    write("b", contents={MODEL: save(dict.fromkeys((stored, head), np.ones(2, np.float32)))})
    for name, status in (MODEL, 0), (f"{MODEL}.index.json", 0), ("other.safetensors", 1):
        diff(sides=(f"a/text/{name}", "b"), status=status)
    write("a", contents={"modules.json": [{"path": "text"}]})
    assert checkpoint.open_checkpoint(Path("a"))[0].guessed == {f"text/{head}"}


def test_a_name_that_two_shards_hold(diff):
    one, two = "1.safetensors", "2.safetensors"
    write("abc", f"{one} {two}", {f"{MODEL}.index.json": index(w=one, v=two)})
    ones = np.ones(2, np.float32)
    for side, value in ("a", 1), ("b", 2), ("c", 3):
        write(side, contents={two: save({"v": ones, "w": ones * value})})
    assert diff(sides="aa", status=0)["rows"] == {"v": "same", "w": "same"}
    assert diff(status=1)["rows"] == {"v": "same", "w": "same", "w#2": "only_expected"}
    assert diff(sides="bc", status=1)["rows"] == {"v": "same", "w": "same", "w#2": "different"}


def test_a_folder_keeps_all_that_its_readers_say(tmp_path, monkeypatch):
    def convert(names):
        return Listing(dict.fromkeys(names, "converted"), warnings=["unknown"])

    notes = {"passed_over": {"args": "object"}, "warnings": ["odd"], "parts": ["2.gguf"]}
    listing = Listing({"w": "stored"}, {"x": "w"}, as_source=convert, **notes)
    monkeypatch.setattr(checkpoint, "_list_file", lambda source: listing)
    write([tmp_path], "text/1.gguf", {"modules.json": [{"path": "text"}]})
    whole, files = checkpoint.open_checkpoint(tmp_path)
    assert (whole.aliases, whole.passed_over) == ({"text/x": "text/w"}, {"text/args": "object"})
    assert (whole.warnings, files.read) == (["in text/, odd"], {"text/1.gguf", "text/2.gguf"})
    converted = whole.as_source(["text/v", "vision/v"])
    assert (converted.tensors, converted.warnings) == (
        {"text/v": "converted"},
        ["in text/, unknown"],
    )


def test_a_converted_model_in_a_subfolder_is_read_unless_excluded(diff):
    write("ab", f"{MODEL} vision/model.onnx")
    assert "a/vision/model.onnx" in diff(status=2)
    assert diff("--exclude", "*.onnx", status=0)["skipped"] == on_both("vision/model.onnx")
