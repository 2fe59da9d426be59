"""Other names and layouts: renaming, transposing, ties, matching by value, and the hints."""

import json
import shlex

import numpy as np
import pytest
from safetensors.numpy import save_file

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.verify.models import matching, streaming

RNG = np.random.default_rng(0)
MODEL = {
    f"h.{layer}.{part}": RNG.normal(size=shape).astype("float32")
    for layer in range(3)
    for part, shape in {"q.weight": (20, 20), "up.weight": (50, 20), "norm.weight": 20}.items()
}


@pytest.fixture
def run(tmp_path, capsys):
    def run(actual, *words, expected=MODEL, metadata=None):
        paths = tmp_path / "a.safetensors", tmp_path / "e.npz"
        save_file({n: np.ascontiguousarray(v) for n, v in actual.items()}, paths[0], metadata)
        np.savez(paths[1], **expected)
        status = main(["diff", *map(str, paths), *words])
        return status, "".join(capsys.readouterr())

    return run


def renamed(change, turns=lambda _: False):
    return {change(name): value.T if turns(name) else value for name, value in MODEL.items()}


def test_renaming_follows_stripping_and_transposing_follows_both(run):
    port = renamed(lambda n: "net.blk_" + n[2:].replace("up", "fc"), lambda n: "norm" not in n)
    options = ["--strip-prefix", "net.", "--rename", r"^blk_(\d+)=h.\1", "--rename", r"fc(?=\.)=up"]
    assert run(port, *options, "--transpose", "*.up.*")[0] == 1
    status, text = run(port, *options, "--transpose", "*.weight")
    assert (status, "9 same" in text) == (0, True)
    names = {r"^blk_(\d+)": r"h.\1", "fc": "up"}
    assert ac.diff_all(port, MODEL, strip_prefix="net.", rename=names, transpose="*").ok


@pytest.mark.parametrize("axes", [(0, 2, 1), (2, 1, 0)])
def test_a_transposed_tensor_streams_from_any_file(tmp_path, monkeypatch, axes):
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 2000)
    expected = RNG.normal(size=(5, 30, 40)).astype("float32")
    actual = expected.copy()
    actual[3, 17, 33] += 1
    np.savez(tmp_path / "a.npz", w=actual.transpose(axes).copy())
    np.save(tmp_path / "w.npy", expected)
    for side in tmp_path / "a.npz", {"w": actual.transpose(axes)}:
        (row,) = ac.diff_all(side, tmp_path / "w.npy", transpose="w").rows
        assert (row.report.unequal, row.report.worst_index) == (1, (3, 17, 33))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--rename", "abc"], "is not REGEX=REPLACEMENT"),
        (["--rename", "(=x"], "cannot rename '('"),
        (["--rename", r"h=\2"], "invalid group reference"),
        (["--rename", r"\d=n"], "gives two tensors of"),
        (["--transpose", "mlp.*"], "--transpose 'mlp.*' matches no tensor"),
    ],
)
def test_bad_options(run, words, cause):
    status, text = run(MODEL, *words)
    assert (status, cause in text) == (2, True), text


@pytest.mark.parametrize(
    ("port", "option"),
    [
        (renamed(lambda n: f"module.model.{n}"), "--strip-prefix module.model."),
        (renamed(lambda n: n.replace("norm.weight", "norm.gamma")), "--rename"),
        (renamed(lambda n: "it's." + n.replace("h.", "layers.")), "--strip-prefix"),
        (renamed(str, lambda n: "up" in n), "--transpose 'h.*.up.weight'"),
        (renamed(str, lambda n: ".q." in n), "--transpose 'h.*.q.weight'"),
        ({f"onnx::MatMul_{n}": v.T for n, v in enumerate(MODEL.values())}, "--match-values"),
    ],
)
def test_the_suggested_options_make_the_sides_meet(run, port, option):
    status, text = run(port, "--json")
    (hint,) = json.loads(text)["hints"]
    assert (status, option in hint) == (1, True), hint
    assert f"hint: {hint}" in run(port)[1]
    assert run(port, *shlex.split(hint.partition(", try ")[2]))[0] == 0


def test_values_pair_quantised_and_transposed_tensors_and_leave_strangers(run):
    order = [*map(str, RNG.permutation(list(MODEL)))]
    port = {f"t{n}": np.round(MODEL[name].T * 2) / 2 for n, name in enumerate(order[1:])}
    port["stranger"] = RNG.normal(size=MODEL[order[0]].shape).astype("float32")
    status, text = run(port, "--match-values", "--min-snr", "10", "--json")
    result = json.loads(text)
    made = {n["actual"]: (n["expected"], n["transposed"]) for n in result["matched"]}
    assert made == {f"t{n}": (name, "norm" not in name) for n, name in enumerate(order[1:])}
    failing = {row["name"]: row["status"] for row in result["tensors"] if not row["ok"]}
    assert (status, failing) == (1, {"stranger": "only_actual", order[0]: "only_expected"})
    assert f"matched t0 with {order[1]}" in run(port, "--match-values")[1]


def test_tensors_with_equal_samples_are_told_apart_by_the_rest():
    sparse = np.zeros((4, 1000), "float32")
    sparse[range(3), [200, 201, 700]] = 1, np.nan, -1
    actual = {f"a{n}": sparse[n] for n in (3, 2, 1, 0)}
    expected = {f"e{n}": sparse[n] for n in range(4)}
    result = ac.diff_all(actual, expected, equal_nan=True, match_values=True)
    assert [each[:2] for each in result.matched] == [(f"a{n}", f"e{n}") for n in range(4)]


def test_matching_reads_few_of_the_pairs(monkeypatch):
    rows, closest = [], matching._closest
    monkeypatch.setattr(matching, "_closest", lambda _, n: rows.append(len(n[0])) or closest(_, n))
    values = RNG.normal(size=(500, 40)).astype("float32")
    actual = {f"a{n}": values[n].astype("float16") for n in range(500)}
    result = ac.diff_all(actual, dict(enumerate(values)), match_values=True)
    assert all(made.actual == f"a{made.expected}" for made in result.matched)
    assert result.ok
    assert sum(rows) < 500 * 500 / 8


def test_tied_weights_meet_where_a_file_names_the_tie(tmp_path, capsys):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_model

    model = torch.nn.ModuleDict({n: torch.nn.Linear(3, 3, bias=False) for n in ("emb", "head")})
    model["head"].weight = model["emb"].weight
    paths = [str(tmp_path / name) for name in ("a.safetensors", "e.pt")]
    save_model(model, paths[0])
    torch.save(model.state_dict(), paths[1])
    for sides in paths, paths[::-1]:
        assert main(["diff", *sides]) == 0
        assert "tied: head.weight is emb.weight\nOK: 2 tensors: 2 same" in capsys.readouterr().out
    untied = model.state_dict() | {"head.weight": torch.zeros(3, 3)}
    assert [row.status for row in ac.diff_all(paths[0], untied).rows] == ["same", "different"]
    save_file({"emb.weight": model["emb"].weight.detach().numpy()}, paths[0])
    assert main(["diff", *paths]) == 1
    assert "head.weight shares its storage with emb.weight" in capsys.readouterr().out


def test_a_list_of_lists_is_transposed_too():
    square = [[1.0, 2.0], [3.0, 4.0]]
    assert not ac.diff_all({"w": square}, {"w": square}, transpose="w").ok
    assert ac.diff_all({"w": square}, {"w": np.transpose(square)}, transpose="w").ok


def test_equal_samples_do_not_decide_which_tensor_or_which_way_round():
    one = np.eye(64, dtype="float32")
    other = one.copy()
    other[20, 45] = 5
    result = ac.diff_all({"extra": one, "p": other.T}, {"P": other}, match_values=True)
    assert result.matched == [("p", "P", True)]


def test_values_find_a_tied_name(run):
    embedding = MODEL["h.0.up.weight"]
    both = {"tokens": embedding, "output": embedding}
    status, text = run(
        {"emb.weight": embedding},
        "--match-values",
        expected=both,
        metadata={"head.weight": "emb.weight"},
    )
    assert (status, "tied: head.weight is emb" in text) == (0, True), text


def test_a_hint_follows_the_renaming_that_is_there(run):
    port, given = renamed(lambda name: f"a.module.{name}"), ("--rename", r"^a\.=")
    (hint,) = json.loads(run(port, *given, "--json")[1])["hints"]
    assert run(port, *given, *shlex.split(hint.partition(", try ")[2]))[0] == 0


def test_scales_are_compared_or_named(run):
    codes, scale = np.ones((2, 2), "int8"), np.float32([2])
    one, other = (
        {"a.weight": codes, "a.weight_scale": scale, "a.input_scale": scale * n} for n in (1, 2)
    )
    assert "without their scales" in run(one, "--include", "*.weight", expected=other)[1]
    assert run(one, "--dequantize", expected=other)[0] == 1
    status, text = run(one, "--dequantize", expected={"a.weight": codes * scale})
    assert (status, "a.input_scale (activation scale)" in text) == (0, True)
    assert run(one | {"b.weight": codes}, "--dequantize")[0] == 2
