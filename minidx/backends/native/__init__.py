"""The default back end: machine code for exactly the program's sizes, through LLVM."""

from minidx.backends.native.executable import NativeBackend

__all__ = ["NativeBackend"]
