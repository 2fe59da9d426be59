"""Finding each pair's tensor in the baseline: a run in the same precision that is known right."""

from collections.abc import Sequence

from akg_compare.errors import OptionError, ShapeError
from akg_compare.verify.models.containers import MISSING, LeafPair
from akg_compare.verify.models.leaves import is_measured, shape_of
from akg_compare.verify.models.objects import Leaf
from akg_compare.verify.text import printable, some, spelled


def baselines_of(
    pairs: Sequence[LeafPair], known: Sequence[LeafPair], is_command: bool = False
) -> list[Leaf]:
    """Return each pair's baseline, or None. In `known`, the baseline has the place of `actual`."""
    found = {each.path: each.actual for each in known if is_measured(each.actual)}
    if found and len(pairs) == len(known) == 1 and not known[0].is_lone:
        # A tensor with no name takes that of its file.
        found = {pairs[0].path: known[0].actual}
    needy = [each for each in pairs if is_measured(each.actual) and is_measured(each.expected)]
    if lacking := [each.name for each in needy if each.path not in found]:
        others = [each.name for each in known if each.expected is MISSING]
        has = f", and has {some(others)} instead" if others else ""
        fix = (
            f"record it as the other two, or leave names out with {spelled('exclude', is_command)}"
        )
        where = "" if is_command else " in diff_all"
        raise OptionError(printable(f"the baseline lacks {some(lacking)}{has}; {fix}{where}"))
    for each in needy:
        own, wanted = shape_of(found[each.path]), shape_of(each.expected)
        if own != wanted and None not in (own, wanted):
            at = f" at {printable(each.name)}" if each.name else ""
            cause = f"the baseline has shape {own}{at}, and expected has {wanted}"
            raise ShapeError(f"{cause}; run the baseline on the same input")
    return [found.get(each.path) for each in pairs]
