"""Files that another process has open, which Windows can neither remove nor replace."""

import errno
import os
from contextlib import contextmanager

import pytest


@contextmanager
def held_open(path):
    """Other systems are made to refuse as Windows does. Closing the given file ends that."""

    def refusing(action):
        def attempt(*paths, **options):
            if not file.closed and os.path.realpath(path) in map(os.path.realpath, paths):
                raise PermissionError(errno.EACCES, "Access is denied", paths[0], None, *paths[1:])
            return action(*paths, **options)

        return attempt

    with open(path, "rb") as file, pytest.MonkeyPatch.context() as patch:
        if os.name != "nt":
            for name in ("unlink", "replace", "rename"):
                patch.setattr(os, name, refusing(getattr(os, name)))
        yield file
