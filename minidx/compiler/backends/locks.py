"""The compilation lock. `fork` waits for it, since a child can't finish another thread's work."""

import contextlib
import os
import threading
from contextlib import AbstractContextManager

COMPILING = threading.RLock()
# In acquisition order. Append to this list only while holding `COMPILING`.
HELD_ACROSS_FORK: list[AbstractContextManager[object]] = [COMPILING]
_held = contextlib.ExitStack()


def _hold() -> None:
    for lock in HELD_ACROSS_FORK:
        _held.enter_context(lock)


def _release() -> None:
    _held.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_release)
