import pytest

from akg_compare.frontend.stepwise import routing


@pytest.fixture
def all_large(monkeypatch):
    """Has arrays of four elements take the route of large ones."""
    monkeypatch.setattr(routing, "LEAST_ELEMENTS", 4)
