"""What an ONNX graph says of its weights, and what a model holds beside them."""

import numpy as np
import pytest

import akg_compare as ac
from tests.verify.formats.test_onnx import constant, external, graph, helper, onnx, raw, write

RNG = np.random.default_rng(0)
Q, V, UP = (RNG.normal(size=shape).astype("float32") for shape in [(8, 8), (8, 8), (16, 8)])
SOURCE = {"h.0.q.weight": Q, "h.0.v.weight": V}


def node(op, inputs, name="", scopes=None, **attributes):
    made = helper.make_node(op, inputs, [f"{op}{inputs}{name}"], name, **attributes)
    if scopes:
        made.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(scopes))
    return made


def biased(part, weight):
    product = node("MatMul", ["x", weight])
    return [product, node("Add", [f"h.0.{part}.bias", product.output[0]])]


def behind(op, part, weight):
    first = node(op, [weight])
    return [first, node("MatMul", ["x", first.output[0]], f"/h.0/{part}/MatMul")]


# Each form's nodes, and whether it stores a weight transposed.
FORMS = {
    "TorchScript": (lambda n, w: [node("MatMul", ["x", w], f"/h.0/{n}/MatMul")], True),
    "wrapped": (lambda n, w: [node("MatMul", ["x", w], f"/model/h/h.0/{n}_1/MatMul")], True),
    "dynamo": (lambda n, w: [node("MatMul", ["x", w], scopes=["", f"h.0.{n}", "linear_1"])], True),
    "transB": (lambda n, w: [node("Gemm", ["x", w], f"/h.0/{n}/Gemm", transB=1)], False),
    "Gemm": (lambda n, w: [node("Gemm", ["x", w], f"/h.0/{n}/Gemm")], True),
    "bias": (biased, True),
    "Identity": (lambda n, w: behind("Identity", n, w), True),
    "Transpose": (lambda n, w: behind("Transpose", n, w), False),
}


def export(path, form, q=Q, v=V, names="ab"):
    make, is_turned = FORMS[form]
    tensors = [raw(w.T if is_turned else w, n) for n, w in zip(names, (q, v), strict=True)]
    return write(path, tensors, [*make("q", names[0]), *make("v", names[1])])


def failing(*sides, **options):
    return {row.name for row in ac.diff_all(*sides, **options).rows if row.status != "same"}


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("form", FORMS)
def test_the_graph_decides_the_pair_and_its_orientation(tmp_path, form, step):
    def sides(**weights):
        return (export(tmp_path / "a.onnx", form, **weights), SOURCE)[::step]

    result = ac.diff_all(*sides(), match_values=True)
    assert result.summary() == "OK: 2 tensors: 2 same"
    assert result.notes()["matched"] == "2 by the graph"
    assert failing(*sides(q=V, v=Q), match_values=True) == set(SOURCE)
    assert failing(*sides(v=V.T), match_values=True) == {"h.0.v.weight"}
    assert not ac.diff_all(*sides(v=-V), match_values=True, ignore_missing=True).ok


def test_selection_and_renaming_reach_the_modules(tmp_path):
    path = export(tmp_path / "a.onnx", "TorchScript", v=V.T)
    assert ac.diff_all(path, SOURCE, match_values=True, exclude="*.v.*").ok
    assert ac.diff_all(path, SOURCE, match_values=True, include="*.q.*").ok
    source, rename = {"query.weight": Q, "value.weight": V}, {"h.0.q": "query", "h.0.v": "value"}
    assert failing(path, source, match_values=True, rename=rename) == {"value.weight"}


def test_two_exports_meet_by_their_modules(tmp_path):
    one = export(tmp_path / "a.onnx", "dynamo")
    assert ac.diff_all(one, export(tmp_path / "b.onnx", "transB", names="cd"), match_values=True).ok
    swapped = export(tmp_path / "b.onnx", "transB", V, Q, "cd")
    assert failing(one, swapped, match_values=True) == {"c", "d"}


def test_named_tensors_in_another_modules_node_fail_by_default(tmp_path):
    source = {"q.bias": Q[0], "v.bias": V[0]}
    tensors = [raw(array, name) for name, array in source.items()]
    nodes = [node("Add", ["x", "v.bias"], "/q/Add"), node("Add", ["q.bias", "x"], "/v/Add")]
    assert failing(write(tmp_path / "a.onnx", tensors, nodes), source) == set(source)
    assert failing(write(tmp_path / "a.onnx", tensors, nodes[:1]), source) == {"v.bias as q.bias"}


def test_an_oblong_matrix_shows_how_the_source_keeps_a_square_one(tmp_path):
    source = {"q.weight": Q, "up.weight": UP}
    nodes = [node("Gemm", ["x", f"{n}.weight"], f"/{n}/Gemm") for n in ("q", "up")]
    path = write(tmp_path / "a.onnx", [raw(array, n) for n, array in source.items()], nodes)
    assert ac.diff_all(path, source, match_values=True).summary() == "OK: 2 tensors: 2 same"
    assert failing(path, source | {"up.weight": UP.T}) == {"q.weight"}
    path = write(tmp_path / "a.onnx", [raw(Q, "q.weight")], nodes[:1])
    assert ac.diff_all(path, {"q.weight": Q}).unchecked == ("q.weight",)


def test_values_alone_give_no_bare_ok_where_a_swap_could_hide(tmp_path):
    nodes = [node("MatMul", ["x", name]) for name in "ab"]
    path = write(tmp_path / "a.onnx", [raw(Q.T, "a"), raw(V.T, "b")], nodes)
    result = ac.diff_all(path, SOURCE, match_values=True)
    assert (result.verdict, [*result.uncompared]) == ("INCOMPLETE", ["wiring"])
    summary = "OK: 2 tensors: 2 same; wiring not checked: h.0.q.weight, h.0.v.weight"
    assert ac.diff_all(path, SOURCE, match_values=True, exclude="wiring").summary() == summary
    assert ac.diff_all({"a": V, "b": Q}, SOURCE, match_values=True).summary() == summary
    rename = {"^a$": "h.0.q.weight", "^b$": "h.0.v.weight"}
    assert ac.diff_all(path, SOURCE, match_values=True, rename=rename, transpose="*").ok
    result = ac.diff_all({"a": UP.T, "b": Q[:0]}, {"w": UP, "e": Q[:0]}, match_values=True)
    assert result.summary() == "OK: 2 tensors: 2 same"


def test_a_parameter_that_was_stored_once_serves_both_names(tmp_path):
    path = write(tmp_path / "a.onnx", [raw(Q, "a")], [helper.make_node("Identity", ["a"], ["b"])])
    assert ac.diff_all(path, {"a": Q, "b": Q}).ok
    assert failing(path, {"a": Q, "b": V}) == {"b"}


def small_model(op="Relu", inputs="ab", axis=0, between="y", labels="cat"):
    nodes = [
        helper.make_node("Concat", [*inputs], [between], between, axis=axis),
        helper.make_node(op, [between], ["z"]),
    ]
    model = helper.make_model(graph([raw(Q, "a"), raw(V, "b")], nodes))
    helper.set_model_props(model, {"labels": labels})
    return model


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        ({"op": "Gelu"}, ["graph"]),
        ({"inputs": "ba"}, ["graph"]),
        ({"axis": 1}, ["graph"]),
        ({"labels": "dog"}, ["metadata.labels"]),
        ({"between": "renamed"}, []),
    ],
)
def test_graphs_and_metadata_are_settings(tmp_path, change, settings):
    onnx.save(small_model(), one := tmp_path / "a.onnx")
    onnx.save(small_model(**change), other := tmp_path / "b.onnx")
    result = ac.diff_all(one, other, exact=True)
    assert ([*result.settings], result.ok) == (settings, not settings)
    assert ac.diff_all(one, other, exact=True, exclude=settings).ok


@pytest.mark.parametrize("part", [lambda m: m, lambda m: m.graph.initializer[0]])
def test_unknown_fields_must_be_equal(tmp_path, part):
    for value in "12":
        part(model := small_model()).MergeFromString(b"\xa2\x06\x01" + value.encode())
        onnx.save(model, tmp_path / f"{value}.onnx")
    one, other = tmp_path / "1.onnx", tmp_path / "2.onnx"
    assert (ac.diff_all(one, one).verdict, ac.diff_all(one, other).verdict) == ("OK", "INCOMPLETE")
    assert ac.diff_all(one, other, exclude="unknown_fields").ok


def test_joined_models_show_the_tensors_of_both(tmp_path):
    parts = [write(tmp_path / f"{name}.onnx", [raw(Q, name)]) for name in "ab"]
    (joined := tmp_path / "c.onnx").write_bytes(b"".join(each.read_bytes() for each in parts))
    assert [failing(joined, each) for each in parts] == [{"b"}, {"a"}]


@pytest.mark.parametrize(("rest", "verdict"), [(b"\0\0\0\0", "OK"), (b"more", "INCOMPLETE")])
@pytest.mark.parametrize("offset", [0, 4])
def test_external_bytes_that_no_tensor_takes(tmp_path, rest, verdict, offset):
    (tmp_path / "data").write_bytes(rest[:offset] + Q.tobytes() + rest[offset:])
    path = write(tmp_path / "a.onnx", [external(shape=Q.shape, offset=offset)])
    assert ac.diff_all(path, {"w": Q}).verdict == verdict
    assert ac.diff_all(path, {"w": Q}, exclude="data").ok


def test_constants_are_summed_up_and_hide_no_weight(tmp_path):
    nodes = [constant(f"c{n}", value_ints=[n, 1]) for n in range(20)]
    tensors = [raw(Q, "w"), raw(np.int64([1, 2]), "val_3")]
    result = ac.diff_all(write(tmp_path / "a.onnx", tensors, nodes), {"w": Q})
    assert (result.ok, result.notes()["skipped entries"]) == (True, "21 (constant)")
    nodes += [constant("codes", value=raw(Q.astype("int8"))), constant("m", value=raw(Q[:1, :1]))]
    nodes += [node("MatMul", ["x", "m"])]
    nodes += [helper.make_node("LinearRegressor", [], ["z"], domain="ai.onnx.ml", intercepts=[0.5])]
    path = write(tmp_path / "a.onnx", [*tensors, raw(np.float32(2), "logit_scale")], nodes)
    assert failing(path, {"w": Q}) == {"codes", "m", "z/intercepts", "logit_scale"}


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_quantised", [False, True])
@pytest.mark.parametrize("dynamo", [False, True])
def test_what_torch_and_onnx_runtime_write(tmp_path, dynamo, is_quantised):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    nn = torch.nn

    class Conv1D(nn.Linear):
        def forward(self, x):
            return torch.addmm(self.bias, x.view(-1, 16), self.weight).view(x.shape)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.v, self.pool = (nn.Linear(16, 16) for _ in range(3))
            self.norms = nn.ModuleList([nn.LayerNorm(16), nn.LayerNorm(16)])
            self.mlp = nn.Sequential(nn.Linear(16, 16), nn.GELU(), Conv1D(16, 16))

        def forward(self, x):
            x = self.norms[0](self.q(x) * self.v(self.v(x)))
            return self.pool(self.norms[1](self.mlp(x))[:, 0])

    torch.manual_seed(0)
    model, path, options = Model().eval(), tmp_path / "a.onnx", {"match_values": True}
    torch.onnx.export(model, (torch.ones(2, 3, 16),), path, dynamo=dynamo)
    if is_quantised:
        written = onnx.load(path)
        # ONNX Runtime stumbles over the shapes of the weights that it transposes.
        del written.graph.value_info[:]
        pytest.importorskip("onnxruntime.quantization").quantize_dynamic(written, path)
        options |= {"dequantize": True, "min_snr": 30}
    source = model.state_dict()
    result = ac.diff_all(path, source, **options)
    assert (result.ok, result.unchecked) == (True, ()), str(result)
    changes = [{name: array.T} for name, array in source.items() if array.ndim == 2]
    for role in "weight", "bias":
        changes.append({f"q.{role}": source[f"v.{role}"], f"v.{role}": source[f"q.{role}"]})
    for change in changes:
        rows = ac.diff_all(path, source | change, **options).rows
        assert {row.name.split(" as ")[-1] for row in rows if not row.ok} == set(change)


def test_the_scale_of_a_nameless_weight_is_no_constant(tmp_path):
    name, codes = "onnx::MatMul_1", np.int8(Q * 20)
    tensors = [raw(codes.T, f"{name}_quantized"), raw(np.float32(0.5), f"{name}_scale")]
    restore = node("DequantizeLinear", [each.name for each in tensors])
    nodes = [restore, node("MatMul", ["x", restore.output[0]], "/q/MatMul")]
    path, source = write(tmp_path / "a.onnx", tensors, nodes), {"q.weight": codes / 2}
    assert ac.diff_all(path, source, match_values=True, dequantize=True).ok
    assert failing(path, {"q.weight": codes}, match_values=True) == {f"{name}_scale"}


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_each_call_of_a_module_is_checked(tmp_path, names):
    calls = zip(names, ("q", "q_1"), strict=True)
    nodes = [node("MatMul", ["x", name], f"/{call}/MatMul") for name, call in calls]
    for other, verdict in (Q, "OK"), (V, "DIFFERENT"):
        path = write(tmp_path / "a.onnx", [raw(Q.T, "a"), raw(other.T, "b")], nodes)
        assert ac.diff_all(path, {"q.weight": Q}, match_values=True).verdict == verdict
        assert ac.diff_all(path, path).ok
