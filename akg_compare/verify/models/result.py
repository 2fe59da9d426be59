"""What `diff_all` returns: a comparison that can show itself."""

from akg_compare.verify.models.outcome import Comparison
from akg_compare.verify.models.table import lines_of


class DiffResult(Comparison):
    """The rows of `diff_all`, in the expected side's order, and the verdict on them.

    Test `ok`, as the result itself is neither true nor false. It prints as the table of
    `akg-compare diff`, shows as its page in a notebook, and pickles without the tensors.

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
