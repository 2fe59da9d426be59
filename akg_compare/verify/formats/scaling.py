"""How a weight is dequantised, as a graph, a layer or the names beside it say."""

from typing import NamedTuple

ACTIVATION, UNAPPLIED = "activation scale", "scale of a weight that is not quantised"
AS_STORED = "against a model that is quantised alike, take it as it is stored, without dequantizing"


class Scaling(NamedTuple):
    """The tensors that belong to a weight, by their names."""

    # What the weight was called before it was quantised.
    name: str
    # A bias has two: those of its weight, and that of its input.
    scales: tuple[str, ...] = ()
    zero_point: str = ""
    # The weight's axis for each axis of the scales, or None if only the shapes can tell.
    axes: tuple[int, ...] | None = None
    # If not 0, the scales have the weight's rank, and each covers so many along the one axis.
    block: int = 0
    divides: bool = False
    # Whether the exporter swapped the last two axes.
    is_transposed: bool = False
    # Why it is refused, if it is.
    problem: str = ""

    @property
    def beside(self) -> list[str]:
        return [*self.scales, *filter(None, [self.zero_point])]


# For a weight, how it is scaled. For a tensor that only a quantised model has, what it is.
Scalings = dict[str, Scaling | str]


def prefixed(scalings: Scalings, prefix: str) -> Scalings:
    """Return the same for tensors whose names have gained a prefix."""
    found: Scalings = {}
    for name, each in scalings.items():
        if isinstance(each, Scaling):
            each = each._replace(
                name=prefix + each.name,
                scales=tuple(prefix + scale for scale in each.scales),
                zero_point=each.zero_point and prefix + each.zero_point,
            )
        found[prefix + name] = each
    return found


def unknown(scheme: str) -> str:
    return f"is quantised in a way that is not known here ({scheme}); {AS_STORED}"
