"""The targets that one test can run on, each taking and giving NumPy arrays."""

import contextlib

NAMES = ["cpu"]


class Cpu:
    name = "cpu"

    def run(self, function, *operands, **options):
        return function(*operands, **options)


@contextlib.contextmanager
def opened(name):
    yield Cpu()
