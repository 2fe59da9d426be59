"""Keeps a fork out of steps that a child could not finish, such as another thread's import."""

import os
import threading

no_fork = threading.RLock()
os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
)
