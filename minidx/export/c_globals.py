"""What a header defines outside its public functions: constant arrays, and helper functions."""

import re
from collections.abc import Callable, Hashable, Iterable

from minidx.export import c_text
from minidx.export.graph import free_name
from minidx.shapes import Array


class Globals:
    """Each is defined when it is first asked for, under a name that starts with `prefix`."""

    def __init__(self, prefix: str, reserved: Iterable[str]) -> None:
        self.prefix, self.flash_bytes = prefix, 0
        self.arrays, self.helpers = list[str](), list[str]()
        self._taken, self._names = {f"{prefix}_{name}" for name in reserved}, dict[Hashable, str]()

    def _is_taken(self, name: str) -> bool:
        return name in self._taken or bool(re.fullmatch(f"{self.prefix}_test_.*s", name))

    def _new(self, key: Hashable, label: str) -> str:
        name = free_name(f"{self.prefix}_{c_text.identifier(label) or 'array'}", self._is_taken)
        self._taken.add(name)
        self._names[key] = name
        return name

    def array(self, label: str, values: Array, note: str = "") -> str:
        key = (label, values.dtype, values.tobytes())
        if key not in self._names:
            name = self._new(key, label)
            self.arrays += [
                c_text.comment(f"{label}: {note or values.shape}"),
                *c_text.array(name, values),
            ]
            self.flash_bytes += values.nbytes
        return self._names[key]

    def helper(self, label: str, define: Callable[[str], list[str]]) -> str:
        """`define` takes the name."""
        if label not in self._names:
            self.helpers += [*define(self._new(label, label)), ""]
        return self._names[label]
