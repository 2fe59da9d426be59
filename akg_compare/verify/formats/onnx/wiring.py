"""Which module of the source model each weight of an ONNX graph serves, and which way round."""

import re
from collections.abc import Iterator

from onnx import GraphProto, NodeProto

from akg_compare.verify.formats.tensors import WeightUse

_LINEAR, _AFFINE = {1: "weight"}, {1: "weight", 2: "bias"}
# What torch calls the parameter at each input of an operator.
_ROLES: dict[str, dict[int, str]] = {
    **dict.fromkeys(("MatMul", "MatMulInteger", "ConvInteger", "PRelu"), _LINEAR),
    **dict.fromkeys(("Gemm", "Conv", "ConvTranspose", "LayerNormalization"), _AFFINE),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization", "RMSNormalization"), _AFFINE),
    "BatchNormalization": _AFFINE | {3: "running_mean", 4: "running_var"},
    "QLinearMatMul": {3: "weight"},
    "QLinearConv": {3: "weight", 8: "bias"},
    "QGemm": {3: "weight", 6: "bias"},
    "Gather": {0: "weight"},
    "Mul": {0: "weight", 1: "weight"},
    "Add": {0: "bias", 1: "bias"},
}
_PASSING = "Identity", "Cast", "QuantizeLinear", "DequantizeLinear", "Transpose"
_PARAMETER = re.compile(r"(.+)\.(?:bias|weight)(?:_Transposed[_\d]*)?(?:_?quantized)?")
ADDED = re.compile(r"(_Transposed(?:_\d+)?)?_quantized$")
_SCOPES = "pkg.torch.onnx.name_scopes"
# For a value: the stored tensor that it comes from, and whether it has been transposed since.
_Origins = dict[str, tuple[str, bool]]


def output_of(node: NodeProto) -> str:
    """Unlike its name, a node's output is unique in its graph."""
    return next(filter(None, node.output), node.name)


def uses_in(
    graph: GraphProto, prefix: str = "", outer: _Origins | None = None
) -> Iterator[WeightUse]:
    """Yield each place at which a node takes a stored tensor as a parameter."""
    stored = [n.name for n in graph.initializer] + [n.values.name for n in graph.sparse_initializer]
    stored += [name for node in graph.node if node.op_type == "Constant" for name in node.output]
    origins = (outer or {}) | {name: (f"{prefix}{name}", False) for name in stored}
    makers = {name: node for node in graph.node for name in node.output}
    # Where nodes have no telling names, the bias that is added to a product has.
    sums = (node.input for node in graph.node if node.op_type == "Add" and len(node.input) == 2)
    biased = {x: b for pair in sums for x, b in (pair, pair[::-1]) if str(b).endswith(".bias")}
    for node in graph.node:
        output = output_of(node)
        attributes = {each.name: each for each in node.attribute}
        for name, held in attributes.items():
            if held.HasField("g"):
                yield from uses_in(held.g, f"{prefix}{output}/{name}/", origins)
        is_plain = "perm" not in attributes or attributes["perm"].ints == [1, 0]
        if node.op_type in _PASSING and is_plain and node.input and node.input[0] in origins:
            name, is_transposed = origins[node.input[0]]
            origins[output] = name, is_transposed ^ (node.op_type == "Transpose")
        for place, role in _ROLES.get(node.op_type, {}).items():
            if place >= len(node.input) or node.input[place] not in origins:
                continue
            name, is_transposed = origins[node.input[place]]
            module, call = _scope(node)
            if role != "weight" or not re.search("MatMul|Gemm", node.op_type):
                yield WeightUse(name, module, role)
                continue
            if module is None:
                added = biased.get(str(output).removesuffix("_output_quantized"))
                named = (_PARAMETER.fullmatch(str(n)) for n in (added, *node.input[2:3], name))
                module = next((each[1] for each in named if each), None)
            is_transposed ^= "transB" in attributes and bool(attributes["transB"].i)
            before = makers.get(node.input[0])
            if before is not None and before.op_type == "DynamicQuantizeLinear" and before.input:
                before = makers.get(before.input[0])
            yield WeightUse(
                name, module, role, not is_transposed, _source_layout(node, call, before)
            )


def dequantized_use(use: WeightUse) -> WeightUse:
    """Once dequantized, a weight has the name and layout that it had before ONNX Runtime."""
    if not (added := ADDED.search(use.name)):
        return use
    inputs_first = not use.inputs_first if added[1] else use.inputs_first
    return use._replace(name=use.name[: added.start()], inputs_first=inputs_first)


def modules_of(node: NodeProto) -> list[str] | None:
    """Return the modules that made a node, from the outside in, or None if it does not show."""
    if scopes := _scopes(node):
        return [*filter(None, scopes[:-1])]
    if not str(node.name).startswith("/"):
        return None
    modules: list[str] = []
    outer = last = ""
    for part in node.name.split("/")[1:-1]:
        # TorchScript repeats the name of a Sequential in those of its children: /mlp/mlp.0/MatMul.
        if modules and not part.startswith(f"{last}."):
            outer = f"{modules[-1]}."
        modules.append(outer + (last := part))
    return modules


def _scopes(node: NodeProto) -> list[str]:
    """torch.export lists the modules from the outside in, and then the call."""
    listed = "".join(str(each.value) for each in node.metadata_props if each.key == _SCOPES)
    return scopes if (scopes := re.findall("'([^']*)'", listed))[1:] else []


def _scope(node: NodeProto) -> tuple[str | None, str]:
    """Return the module that made a node, and the function that it called, as far as they show."""
    if (modules := modules_of(node)) is None:
        return None, ""
    return "".join(modules[-1:]), re.sub(r"_\d+$", "", "".join(_scopes(node)[-1:]))


def _source_layout(node: NodeProto, call: str, before: NodeProto | None) -> str | None:
    """Say how the source keeps the matrix of a product, where the graph shows it."""
    if call == "linear":
        return "linear"
    # GPT-2's Conv1D flattens its input itself, which nn.Linear never does.
    module = _scope(node)[0]
    is_own = module and before and before.op_type == "Reshape" and _scope(before)[0] == module
    if is_own or call in ("addmm", "matmul", "mm") or str(node.name).startswith("node_addmm"):
        return "as_used"
    # ONNX Runtime makes a MatMul of a Gemm. Older versions transpose its weight under its name.
    return "rewritten" if re.search(r"(Gemm|node_linear)[_\d]*_MatMul", str(node.name)) else None
