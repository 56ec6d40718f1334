"""From LLVM IR to a function in memory."""

import ctypes
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from minidx.compiler.backends import locks
from minidx.compiler.backends.native import cache
from minidx.compiler.backends.native.target import Target

# llvmlite also takes its lock when the garbage collector frees code, on any thread.
locks.HELD_ACROSS_FORK.append(llvm.ffi.lib._lock)


def check_execution() -> None:
    """Raises `OSError` if the system forbids executable memory, where a call would crash."""
    llvm.check_jit_execution()


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> llvm.TargetMachine:
    _initialise()
    # This keeps the large code model: the engine may put code and constants over 2 GB apart.
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )


def object_code(source: str, target: Target) -> bytes:
    """The IR is emitted in its final form, so it goes straight to instruction selection."""
    machine = _machine(target)
    # A context keeps every constant and type that it has seen, so each program gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        return machine.emit_object(module)


class Library:
    """Compiled code, which stays in memory for as long as its `entry`."""

    def __init__(self, source: str, target: Target, entry: str, returns: Any = None) -> None:
        key = hashlib.sha256(f"{llvm.llvm_version_info} {target} {source}".encode()).hexdigest()
        code = cache.read(key)
        if code is None:
            cache.write(key, code := object_code(source, target))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        # Without argument types ctypes converts quickest. It releases the GIL for the call.
        function: Any = ctypes.CFUNCTYPE(returns)(engine.get_function_address(entry))
        function.keeps_alive = (engine, code)  # the engine reads the code without copying it
        self.entry: Callable[..., Any] = function
