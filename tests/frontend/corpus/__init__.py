"""Everyday array idioms, written without regard to what can be traced.

Each one is its own reference: what the undecorated function does is what is expected.
"""

from . import evaluation, imaging, point_clouds, remote_sensing, tables, time_series
from .inputs import Idiom, idioms_of

__all__ = ["IDIOMS", "Idiom", "torch_idioms"]

IDIOMS = idioms_of(imaging, remote_sensing, point_clouds, time_series, tables, evaluation)


def torch_idioms():
    """The idioms that take torch tensors; a function, since torch is optional."""
    from . import torch_spellings

    return idioms_of(torch_spellings)
