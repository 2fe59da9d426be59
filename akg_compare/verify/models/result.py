"""What `diff_all` returns: an outcome that can show itself."""

from akg_compare.verify.models.outcome import Outcome
from akg_compare.verify.models.table import lines_of


class DiffResult(Outcome):
    """The rows of `diff_all`, in the expected side's order, and the verdict on them.

    >>> result = ac.diff_all({"w": [1.0, 2.5], "b": 0}, {"w": [1.0, 2.0], "b": 0}, min_snr=20)
    >>> result.ok, result.rows
    (False, [<Row 'w' different snr_db=13.0>, <Row 'b' same snr_db=inf>])
    """

    def __repr__(self) -> str:
        return f"<DiffResult {self.summary()}>"

    def __str__(self) -> str:
        return "\n".join(text for text, _ in lines_of(self))

    def _repr_html_(self) -> str:
        from akg_compare.verify.models.page import render_embedded

        return render_embedded(self)
