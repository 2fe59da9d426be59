"""Which scales an ONNX graph applies to which of its stored tensors, and along which axis."""

import functools
import math
from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, NodeProto

from akg_compare.verify.formats.onnx.wiring import ADDED, output_of
from akg_compare.verify.formats.scaling import ACTIVATION, UNAPPLIED, Scaling, Scalings, unknown
from akg_compare.verify.formats.tensors import StoredTensor, Tensors


class _Operand(NamedTuple):
    """Positions among a node's inputs. The scales of an output have no codes."""

    codes: int | None
    scale: int
    zero_point: int
    axes: tuple[int, ...] = ()


_A, _B = _Operand(0, 1, 2), _Operand(3, 4, 5)
_UNARY = _A, _Operand(None, 3, 4)
_BINARY = _A, _B, _Operand(None, 6, 7)
_OPERANDS: dict[str, tuple[_Operand, ...]] = {
    "QuantizeLinear": (_Operand(None, 1, 2),),
    "QLinearConv": (_A, _Operand(3, 4, 5, (0,)), _Operand(None, 6, 7)),
    "QLinearMatMul": (_Operand(0, 1, 2, (-2,)), _Operand(3, 4, 5, (-1,)), _Operand(None, 6, 7)),
    "QLinearWhere": (_Operand(1, 2, 3), _Operand(4, 5, 6), _Operand(None, 7, 8)),
    "QAttention": (_Operand(0, 3, 6), _Operand(1, 4, 7, (-1,))),
    "QEmbedLayerNormalization": tuple(_Operand(n, n + 6, n + 11) for n in range(2, 7)),
    "DynamicQuantizeLSTM": (_Operand(1, 8, 9, (0, 2)), _Operand(2, 10, 11, (0, 2))),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), _BINARY),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), _UNARY),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), _UNARY),
}
# The axes of the scales of each operand. A later Mul applies them.
_INTEGER: dict[str, list[tuple[int, ...]]] = {
    "MatMulInteger": [(-2,), (-1,)],
    "ConvInteger": [(), (0,)],
}
_BIASES = {"QLinearConv": 8, "QGemm": 6}
_PACKED = {"MatMulNBits": 1, "MatMulBnb4": 1, "GatherBlockQuantized": 0}
# Operators that only move codes, with the inputs that they take them from.
_MOVES: dict[str, tuple[int, ...]] = {"Pad": (0, 2)}
_MOVES |= dict.fromkeys(("Gather", "GatherElements", "Slice", "Split", "Transpose"), (0,))
_MOVES |= dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), (0,))
_COMPUTED = ""


def scalings_in(graph: GraphProto, tensors: Tensors) -> Scalings:
    """Return what the nodes say of the tensors, which have the names that the reader gave them."""
    found: Scalings = {}
    _Graph(graph, "", ChainMap(), tensors, found).read()
    return found


class _Graph:
    def __init__(
        self,
        graph: GraphProto,
        prefix: str,
        outer: ChainMap[str, str],
        tensors: Tensors,
        found: Scalings,
    ) -> None:
        self._graph, self._prefix, self._tensors, self._found = graph, prefix, tensors, found
        own = [each.name for each in graph.initializer]
        own += [name for node in graph.node if node.op_type == "Constant" for name in node.output]
        self._stored = outer.new_child(
            {n: f"{prefix}{n}" for n in own if f"{prefix}{n}" in tensors}
        )
        self._moved: dict[str, set[str]] = {}

    def read(self) -> None:
        for node in self._graph.node:
            kind, inputs = node.op_type, _inputs(node)
            if kind == "Identity" and inputs[0] in self._stored:
                self._stored.update(dict.fromkeys(node.output, self._stored[inputs[0]]))
            elif kind in _MOVES:
                origins = {n for at in _MOVES[kind] for n in self._origins(inputs[at])}
                self._moved |= dict.fromkeys(node.output, origins)
                if str(inputs[1]).endswith("_bias_reshape_shape"):
                    self._set_aside(inputs[1], "shape of a bias")
            elif kind in _INTEGER:
                self._integer(node)
            elif kind in _PACKED:
                for name in filter(None, self._origins(inputs[_PACKED[kind]])):
                    self._found[name] = Scaling(name, problem=unknown(kind))
            else:
                self._scaled(node)
            for each in node.attribute:
                if each.HasField("g"):
                    inner = f"{self._prefix}{output_of(node)}/{each.name}/"
                    _Graph(each.g, inner, self._stored, self._tensors, self._found).read()

    def _scaled(self, node: NodeProto) -> None:
        kind, inputs = node.op_type, _inputs(node)
        for operand in _operands(node):
            codes = "" if operand.codes is None else inputs[operand.codes]
            beside = inputs[operand.scale], inputs[operand.zero_point]
            self._note(node, codes, beside[:1], beside[1], operand.axes)
            if _COMPUTED in self._origins(codes):
                is_weight = kind == "QuantizeLinear" and inputs[0] in self._stored
                for name in beside:
                    self._set_aside(name, UNAPPLIED if is_weight else ACTIVATION)
        if kind in _BIASES and (bias := inputs[_BIASES[kind]]) in self._stored:
            self._note(node, bias, (inputs[4], inputs[1]), "", (-1,))
            if (alpha := _option(node, "alpha")) and alpha.f != 1:
                name = self._stored[bias]
                self._found[name] = Scaling(name, problem=unknown("a QGemm with an alpha"))

    @functools.cached_property
    def _links(self) -> tuple[dict[str, NodeProto], dict[str, NodeProto]]:
        """The node that makes each value, and the last that uses it."""
        nodes = self._graph.node
        return {v: n for n in nodes for v in n.output}, {v: n for n in nodes for v in n.input}

    def _integer(self, node: NodeProto) -> None:
        """Follow the product through a Cast to its Mul by the product of both scales."""
        makers, users = self._links
        value = next(iter(node.output), "")
        scales: list[str] = []
        if (cast := users.get(value)) and cast.op_type == "Cast":
            value = next(iter(cast.output), "")
            if (last := users.get(value)) and last.op_type == "Mul":
                muls = [makers.get(name) for name in last.input if name != value]
                scales = [n for mul in muls if mul and mul.op_type == "Mul" for n in mul.input]
        inputs = _inputs(node)
        # The scale of an activation is computed, so a stored one is the weight's in either order.
        stored = [name for name in scales if name in self._stored]
        for at, axes in enumerate(_INTEGER[node.op_type] if len(scales) == 2 else ()):
            scale = stored[0] if len(stored) == 1 else scales[at]
            self._note(node, inputs[at], (scale,), inputs[at + 2], axes)
            if len(stored) == 2 and _COMPUTED in self._origins(inputs[at]):
                self._set_aside(scale, ACTIVATION)
                self._set_aside(inputs[at + 2], ACTIVATION)

    def _note(
        self,
        node: NodeProto,
        codes: str,
        scales: tuple[str, ...],
        zero_point: str,
        axes: tuple[int, ...],
    ) -> None:
        for name in filter(None, self._origins(codes)):
            added = ADDED.search(name)
            block = _option(node, "block_size")
            scaling = Scaling(
                name[: added.start()] if added else name,
                tuple(self._stored.get(each, "") for each in scales),
                self._stored.get(zero_point, ""),
                axes,
                block.i if block else 0,
                is_transposed=node.op_type == "DynamicQuantizeLSTM" or bool(added and added[1]),
            )
            cause = ""
            if not all(scaling.scales) or (zero_point and not scaling.zero_point):
                cause = "scales that the graph computes"
            elif self._is_single(scaling.scales[0]):
                scaling = scaling._replace(axes=(), block=0)
            elif codes not in self._stored:
                cause = "scales along an axis of a tensor that is made from it"
            if isinstance(known := self._found.get(name), Scaling) and known != scaling:
                cause = "other scales in each node that uses it"
            self._found[name] = Scaling(name, problem=unknown(cause)) if cause else scaling

    def _is_single(self, name: str) -> bool:
        tensor = self._tensors[name]
        return isinstance(tensor, StoredTensor) and math.prod(tensor.layout.shape) == 1

    def _origins(self, value: str) -> set[str]:
        """Return the stored tensors whose elements a value holds."""
        if value in self._stored:
            return {self._stored[value]}
        return self._moved.get(value, {_COMPUTED})

    def _set_aside(self, value: str, kind: str) -> None:
        if value in self._stored:
            self._found.setdefault(self._stored[value], kind)


def _operands(node: NodeProto) -> Iterator[_Operand]:
    if node.op_type == "DequantizeLinear":
        axis = _option(node, "axis")
        yield _A._replace(axes=(axis.i if axis else 1,))
    elif node.op_type == "QGemm":
        trans_b = _option(node, "transB")
        yield from (
            _A,
            _B._replace(axes=(0 if trans_b and trans_b.i else 1,)),
            _Operand(None, 7, 8),
        )
    elif node.op_type == "QLinearConcat":
        yield _Operand(None, 0, 1)
        yield from (_Operand(n, n + 1, n + 2) for n in range(2, len(node.input) - 2, 3))
    else:
        yield from _OPERANDS.get(node.op_type, ())


def _inputs(node: NodeProto) -> list[str]:
    """Optional inputs at the end may be left out."""
    return [*node.input, *[""] * 18]


def _option(node: NodeProto, name: str) -> AttributeProto | None:
    return next((each for each in node.attribute if each.name == name), None)
