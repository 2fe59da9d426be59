"""Where a schedule gets its numbers: the default, a stored record, or the tuner's sample."""

from collections.abc import Sequence


class Choices:
    """Answers with the stored value of a choice if the schedule still offers it."""

    def __init__(self, stored: dict[str, int]) -> None:
        self._stored = stored
        self.taken: dict[str, int] = {}

    def __call__(self, name: str, default: int, offered: Sequence[int]) -> int:
        self.taken[name] = self.pick(name, default, sorted({default, *offered}))
        return self.taken[name]

    def pick(self, name: str, default: int, offered: Sequence[int]) -> int:
        """Return one of `offered`, which holds the default."""
        return self._stored[name] if self._stored.get(name) in offered else default
