"""GGUF files that the `gguf` package wrote, against that package and the converter's own steps."""

import os
import struct
import sys
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from akg_compare.cli import main
from akg_compare.errors import FormatError
from akg_compare.verify.formats.blocks import Blocks, Boxes
from akg_compare.verify.formats.checkpoint import open_checkpoint
from akg_compare.verify.formats.tensors import OpaqueTensor, StoredTensor, UnreadableTensor

Type = gguf.GGMLQuantizationType
HEADS = {"attention.head_count": 4, "attention.head_count_kv": 2}


def write(path, tensors, architecture="llama", facts=HEADS, tokens=("a", "bc"), **options):
    """A tensor is an array, or its bytes and its type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in facts.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_token_list(list(tokens))
    writer.add_token_scores([0.5, 1.5])
    writer.add_array("nested", [["x"], ["y", "z"]])
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data.copy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def listing(path):
    return open_checkpoint(path)[0]


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def q8(values):
    return gguf.quantize(values, Type.Q8_0), Type.Q8_0


def random_blocks(kind, *shape):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    return np.random.default_rng(0).integers(0, 256, (*shape[:-1], shape[-1] * size), np.uint8)


def interleaved(values, heads):
    """What llama.cpp's converter does to Q and K: the rows of a head's halves take turns."""
    halves = [np.split(head, 2) for head in np.split(values, heads)]
    return np.array(
        [row for one, other in halves for pair in zip(one, other, strict=True) for row in pair]
    )


def assert_reads_as(tensor, wanted):
    np.testing.assert_array_equal(tensor.whole(), wanted, strict=True)
    random = np.random.default_rng(1)
    ends = ([sorted(random.integers(0, n + 1, 2).tolist()) for n in wanted.shape] for _ in range(9))
    boxes = Boxes.of(wanted.shape, (tuple(slice(*side) for side in box) for box in ends))
    for blocks in (boxes, *(Blocks(wanted.shape, order, 100) for order in ("C", "F", None))):
        for box, found in zip(blocks, tensor.read(blocks), strict=True):
            np.testing.assert_array_equal(found, wanted[box], strict=True)


@pytest.mark.parametrize("kind", [n for n in Type if gguf.GGML_QUANT_SIZES[n][0] > 1], ids=repr)
def test_any_bytes_decode_as_in_the_package(kind, tmp_path):
    raw = random_blocks(kind, 50, 30)
    tensor = listing(write(tmp_path / "a.gguf", {"w": (raw, kind)})).tensors["w"]
    assert tensor.stored_dtype == kind.name
    try:
        with np.errstate(all="ignore"):
            wanted = gguf.dequantize(raw, kind)
    except NotImplementedError:
        assert isinstance(tensor, OpaqueTensor)
        assert tensor.shape == (50, 30 * gguf.GGML_QUANT_SIZES[kind][0])
        assert tensor.data.whole().tobytes() == raw.tobytes()
        return
    found = tensor.whole()
    bits = (np.where(np.isnan(n), np.float32("nan"), n).view(np.uint32) for n in (found, wanted))
    np.testing.assert_array_equal(*bits, strict=True)


@pytest.mark.parametrize("shape", [(320,), (7, 96), (3, 4, 64), (0, 32)], ids=str)
def test_boxes_may_cut_blocks(shape, tmp_path):
    raw = q8(weights(*shape))[0] if all(shape) else np.zeros((0, 34), np.uint8)
    wanted = gguf.dequantize(raw, Type.Q8_0) if all(shape) else weights(*shape)
    tensors = listing(write(tmp_path / "a.gguf", {"w": (raw, Type.Q8_0)})).tensors
    assert_reads_as(tensors["w"], wanted)


@pytest.mark.parametrize("order", gguf.GGUFEndian, ids=repr)
def test_plain_types_in_either_byte_order(order, tmp_path):
    plain = {n: (9 * weights(3, 5)).astype(n) for n in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")}
    brain = weights(2, 32).astype(ml_dtypes.bfloat16)
    others = {"bf16": (brain.view(np.uint8), Type.BF16), "q8": q8(weights(2, 32))}
    tensors = listing(write(tmp_path / "a.gguf", plain | others, endianess=order)).tensors
    for name, values in plain.items():
        assert tensors[name].stored_dtype == values.dtype.name
        np.testing.assert_array_equal(tensors[name].whole(), values)
    if order == gguf.GGUFEndian.BIG:
        assert all("big-endian" in tensors[name].problem for name in others)
    else:
        np.testing.assert_array_equal(tensors["bf16"].whole(), brain, strict=True)


def test_memory_does_not_grow_with_a_tensor_or_the_tokenizer(tmp_path):
    stored = {"blk.0.attn_q.weight": (random_blocks(Type.Q8_0, 4096, 32), Type.Q8_0)}
    path = write(tmp_path / "a.gguf", stored, tokens=map(str, range(20_000)))

    def read():
        (tensor,) = listing(path).as_source(["layers.0.self_attn.q_proj.weight"]).tensors.values()
        return sum(n.size for n in tensor.read(Blocks(tensor.layout.shape, "C", 1 << 16)))

    assert read() == 4096 * 1024
    tracemalloc.start()
    read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.fixture
def parts(tmp_path):
    tensors = {f"w{n}": weights(4, seed=n) for n in range(4)}
    write(tmp_path / "m.gguf", tensors, split_max_tensors=2, small_first_shard=True)
    return sorted(tmp_path.glob("m-*.gguf"))


def test_any_part_stands_for_all(parts):
    assert len(parts) == 3
    for part in parts:
        found, files = open_checkpoint(part)
        assert files.read == {each.name for each in parts}
        assert [*found.tensors] == ["w0", "w1", "w2", "w3"]
        for seed, tensor in enumerate(found.tensors.values()):
            np.testing.assert_array_equal(tensor.whole(), weights(4, seed=seed))


def test_the_first_part_describes_the_model(tmp_path):
    stored = {"output.weight": weights(2, 2), "blk.0.attn_k.bias": interleaved(weights(8), 2)}
    write(tmp_path / "m.gguf", stored, split_max_tensors=1)
    name = "model.layers.0.self_attn.k_proj.bias"
    found = listing(tmp_path / "m-00002-of-00002.gguf").as_source([name])
    assert_reads_as(found.tensors[name], weights(8))


def test_parts_that_are_missing_or_do_not_belong(parts, tmp_path):
    first, second, third = parts
    with pytest.raises(FormatError, match=r"is part 3 of 3 .* ends in -00003-of-00003\.gguf"):
        listing(third.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(FormatError, match=f"{third.name} is missing"):
        listing(first)
    third.write_bytes(second.read_bytes())
    with pytest.raises(FormatError, match=f"{third.name} is not part 3"):
        listing(first)
    for names, cause in (("abcde", "is not part 3"), (["a", "b", "w0", "w1"], "a second 'w0'")):
        tensors = {name: weights(4) for name in names}
        write(tmp_path / "o.gguf", tensors, split_max_tensors=2, small_first_shard=len(names) == 4)
        (tmp_path / "o-00003-of-00003.gguf").rename(third)
        with pytest.raises(FormatError, match=cause):
            listing(first)


@pytest.fixture
def sound(tmp_path):
    tensors = {"blk.0.attn_q.weight": q8(weights(8, 32)), "output.weight": weights(2, 4)}
    return write(tmp_path / "a.gguf", tensors)


@pytest.mark.parametrize(
    ("after", "skip", "value", "cause"),
    [
        (b"", 0, b"GGML", "magic"),
        (b"GGUF", 0, struct.pack("<I", 9), "version 9"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "tensors, and the limit"),
        (b"GGUF", 12, struct.pack("<Q", 2**64 - 1), "keys, and the limit"),
        (b"GGUF", 20, struct.pack("<Q", 2**64 - 1), "its header needs"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**40), "limit of 10,000,000 strings"),
        (b"ggml.tokens", 8, struct.pack("<Q", 10**6), "its header needs"),
        (b"ggml.tokens", 16, struct.pack("<Q", 2**64 - 1), "its header needs"),
        (b"ggml.scores", 8, struct.pack("<Q", 2**62), "its header needs"),
        (b"nested", 4, struct.pack("<IQ", 9, 1) * 10, "levels of arrays"),
        (b"attn_q.weight", 0, struct.pack("<I", 2**31), "its header needs"),
        (b"attn_q.weight", 4, struct.pack("<Q", 33), "a block of Q8_0 has 32"),
        (b"attn_q.weight", 12, struct.pack("<Q", 2**63), "needs .* bytes, and the file has"),
        (b"attn_q.weight", 12, struct.pack("<Q", 9), "overlaps"),
        (b"output.weight", 24, struct.pack("<Q", 2**64 - 32), "needs .* bytes, and the file has"),
        (b"output.weight", 24, struct.pack("<Q", 273), "alignment"),
    ],
)
def test_a_header_that_lies(sound, after, skip, value, cause):
    content = bytearray(sound.read_bytes())
    at = content.index(after) + len(after) + skip
    content[at : at + len(value)] = value
    sound.write_bytes(content)
    with pytest.raises(FormatError, match=rf"a\.gguf is cut off, damaged .*{cause}"):
        listing(sound)


def test_no_key_is_dropped(sound):
    content = sound.read_bytes()
    sound.write_bytes(content.replace(b"tokenizer.ggml.scores", b"GGUF.izer.ggml.scores"))
    assert "GGUF.izer.ggml.scores" in listing(sound).settings
    sound.write_bytes(content.replace(b"ggml.scores", b"ggml.tokens"))
    with pytest.raises(FormatError, match="is repeated"):
        listing(sound)


def test_a_file_that_is_cut_off_anywhere(sound):
    for size in reversed(range(0, sound.stat().st_size, 7)):
        os.truncate(sound, size)
        with pytest.raises(FormatError, match=r"a\.gguf"):
            listing(sound)


def test_a_newer_type_spoils_only_its_tensor(sound):
    content = bytearray(sound.read_bytes())
    content[content.index(b"attn_q.weight") + 13 + 20] = 200
    sound.write_bytes(content)
    tensors = listing(sound).tensors
    assert "the type 200" in tensors["blk.0.attn_q.weight"].problem
    np.testing.assert_array_equal(tensors["output.weight"].whole(), weights(2, 4))


@pytest.mark.filterwarnings("error")
def test_changed_bytes_are_read_or_refused(sound):
    content, random, outcomes = sound.read_bytes(), np.random.default_rng(0), set()
    names = ["model.layers.0.self_attn.q_proj.weight", "lm_head.weight"]
    for _ in range(int(os.environ.get("AKG_COMPARE_TEST_FILES", "200"))):
        changed = bytearray(content)
        for at in random.integers(0, content.index(b"output.weight") + 45, random.integers(1, 4)):
            changed[at] = random.choice([0, 1, 8, 9, 128, 255, random.integers(256)])
        sound.write_bytes(changed)
        try:
            for tensor in listing(sound).as_source(names).tensors.values():
                if isinstance(tensor, StoredTensor):
                    assert tensor.whole().shape == tensor.layout.shape
            outcomes.add("read")
        except FormatError as error:
            outcomes.add(str(error).partition(" ")[0])
    assert outcomes == {"read", str(sound)}


def test_without_the_package_it_says_what_to_install(sound, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(FormatError, match=r"needs the gguf package.*\[formats\]"):
        listing(sound)


@pytest.mark.parametrize("prefix", ["model.", "", "module.model.", "net.language_model.model."])
def test_llamas_rows_are_put_back(prefix, tmp_path):
    stored, source = {}, {}
    for letter, rows, heads in (("q", 24, 4), ("k", 12, 2), ("v", 12, None)):
        exact = gguf.dequantize(*q8(weights(rows, 64)))
        for ending, values in (("weight", weights(rows, 64)), ("bias", weights(rows))):
            moved = interleaved(values, heads) if heads else values
            is_weight = ending == "weight"
            stored[f"blk.11.attn_{letter}.{ending}"] = q8(moved) if is_weight else moved
            name = f"{prefix}layers.11.self_attn.{letter}_proj.{ending}"
            source[name] = exact if is_weight else values
    found = listing(write(tmp_path / "a.gguf", stored)).as_source(source)
    assert (found.tensors.keys(), found.warnings) == (source.keys(), [])
    for name, wanted in source.items():
        assert_reads_as(found.tensors[name], wanted)


W = weights(16, 6)


@pytest.mark.parametrize(
    ("architecture", "name", "stored_name", "stored", "wanted"),
    [
        ("llama", "layers.0.attention.wq.weight", "blk.0.attn_q.weight", W, W),
        ("llama", "blk.0.attn_q.weight", "blk.0.attn_q.weight", W, W),
        (
            "olmo",
            "model.layers.0.self_attn.k_proj.weight",
            "blk.0.attn_k.weight",
            interleaved(W, 2),
            W,
        ),
        ("qwen2", "model.layers.0.self_attn.q_proj.weight", "blk.0.attn_q.weight", W, W),
        ("gpt2", "h.2.attn.c_attn.weight", "blk.2.attn_qkv.weight", W.T.copy(), W),
        ("gpt2", "wte.weight", "token_embd.weight", W, W),
        ("gemma2", "model.norm.weight", "output_norm.weight", W[0], W[0] - 1),
        ("bert", "bert.embeddings.LayerNorm.gamma", "token_embd_norm.weight", W[0], W[0]),
        (
            "t5",
            "decoder.block.7.layer.1.EncDecAttention.q.weight",
            "dec.blk.7.cross_attn_q.weight",
            W,
            W,
        ),
    ],
)
def test_an_architecture(architecture, name, stored_name, stored, wanted, tmp_path):
    path = write(tmp_path / "a.gguf", {stored_name: stored}, architecture)
    found = listing(path).as_source([name])
    assert ([*found.tensors], found.warnings) == ([name], [])
    assert_reads_as(found.tensors[name], wanted)


def test_keys_have_the_heads_of_queries_unless_told_and_rows_must_fit(tmp_path):
    stored, name = {"blk.0.attn_k.weight": interleaved(W, 4)}, "layers.0.self_attn.k_proj.weight"

    def keys(facts):
        return (
            listing(write(tmp_path / "a.gguf", stored, facts=facts)).as_source([name]).tensors[name]
        )

    assert_reads_as(keys({"attention.head_count": 4}), W)
    for facts in ({}, {"attention.head_count": 3}, {"attention.head_count": 16}):
        assert isinstance(keys(facts), UnreadableTensor)


def test_every_stacked_expert_gets_a_row(tmp_path):
    stack = q8(weights(3, 4, 32))
    names = [f"model.layers.0.block_sparse_moe.experts.{n}.w1.weight" for n in range(3)]
    path = write(tmp_path / "a.gguf", {"blk.0.ffn_gate_exps.weight": stack})
    tensors = listing(path).as_source(names[:2]).tensors
    assert [*tensors] == names
    for tensor, wanted in zip(tensors.values(), gguf.dequantize(*stack), strict=True):
        assert_reads_as(tensor, wanted)


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_a_head_that_is_not_stored_is_the_embedding(architecture, tmp_path):
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    tied = listing(write(tmp_path / "a.gguf", {"token_embd.weight": W}, architecture))
    found = tied.as_source([head, embedding, f"ema.{embedding}"])
    assert ([*found.tensors], found.aliases) == ([embedding], {head: embedding})
    assert [*tied.as_source([head]).tensors] == [head]
    both = {"token_embd.weight": W, "output.weight": -W}
    found = listing(write(tmp_path / "b.gguf", both, architecture)).as_source([head, embedding])
    assert not found.aliases
    assert_reads_as(found.tensors[head], -W)


@pytest.mark.parametrize(
    ("architecture", "name"), [("deepseek2", "model.norm.weight"), ("new", "output_norm.weight")]
)
def test_an_unknown_conversion_is_named(architecture, name, tmp_path):
    own = listing(write(tmp_path / "a.gguf", {"output_norm.weight": W}, architecture))
    found = own.as_source(["model.norm.weight"])
    (warning,) = found.warnings
    assert [*found.tensors] == [name]
    assert repr(architecture) in warning
    assert "is unknown" in warning
    assert not own.as_source(["output_norm.weight"]).warnings


def test_the_command_compares_a_model_with_its_source(tmp_path, capsys):
    query, embedding = weights(16, 32), weights(4, 32)
    stored = {
        "token_embd.weight": embedding,
        "rope_freqs.weight": weights(4),
        "blk.0.attn_q.weight": q8(interleaved(query, 4)),
    }
    source = {
        "model.embed_tokens.weight": embedding,
        "lm_head.weight": embedding.copy(),
        "model.layers.0.self_attn.q_proj.weight": query,
    }
    files = [str(write(tmp_path / "a.gguf", stored)), str(tmp_path / "model.safetensors")]
    save_file(source, files[1])
    error = gguf.dequantize(*q8(query)) - query
    snr = 20 * np.log10(np.linalg.norm(query) / np.linalg.norm(error))
    assert main(["diff", *files, f"--min-snr={snr - 0.01}"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("Q8_0 vs float32", "rope_freqs.weight", "3 tensors"))
    assert main(["diff", *files[::-1], "--min-snr=30"]) == 0
    source["lm_head.weight"] *= 2
    save_file(source, files[1])
    assert main(["diff", *files, "--min-snr=30"]) == 1
