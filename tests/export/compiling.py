"""Compiling exported headers, and running them on rows."""

import ctypes
import math
import shutil
import subprocess

import numpy as np
import pytest

from minidx.shapes.nested import leaves, nested_as

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Wshadow", "-Wconversion", "-Wdouble-promotion"]
SANITIZED = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
CORTEX_M0 = ["-mcpu=cortex-m0", "-mthumb"]
CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]


def compile_c(compiler, source, *flags):
    """Any warning fails. Gives the path of what was built."""
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    language = ["-x", "c++", "-std=c++11"] if compiler.endswith("++") else ["-x", "c", "-std=c99"]
    built = source.with_suffix(".out")
    command = [compiler, *language, *STRICT, source, *flags, "-o", built]
    done = subprocess.run(command, capture_output=True, text=True, cwd=source.parent)
    assert done.returncode == 0 and not done.stderr, done.stderr[:3000]
    return built


def shared_library(header, prefix):
    macros = f"-D{prefix.upper()}_API=", f"-D{prefix.upper()}_SELF_CHECK"
    return ctypes.CDLL(compile_c("gcc", header, *macros, "-O1", "-shared", "-fPIC", "-lm"))


def exported_names(noun, count):
    return [noun] if count == 1 else [f"{noun}_{k}" for k in range(count)]


def _arguments(model):
    """The C type of each input and of each output, by name."""
    signature = model._engine.signature
    for noun, specs in (("input", signature.inputs), ("output", signature.outputs)):
        types = ("int32_t" if spec.is_index else "float" for spec in specs)
        yield dict(zip(exported_names(noun, len(specs)), types, strict=True))


class Program:
    """One program that includes `<prefix>.h` for each of `models`, and so runs them all."""

    def __init__(self, folder, models):
        self._models, self.source = models, folder / "main.c"
        lines = ["#include <stdio.h>", "#include <stdlib.h>", "#include <string.h>"]
        for prefix, model in models.items():
            macro, (takes, gives) = prefix.upper(), _arguments(model)
            # Exactly sized blocks on the heap, so that the sanitizer sees any step outside them.
            size = {name: f"4 * {macro}_{name.upper()}_SIZE" for name in takes | gives}
            blocks = (f"{t} *{n} = ({t} *)malloc({size[n]});" for n, t in (takes | gives).items())
            lines.append(f"""
#define {macro}_SELF_CHECK
#include "{prefix}.h"
static int run_{prefix}(void) {{
    {" ".join(blocks)}
    while ({" && ".join(f"fread({name}, {size[name]}, 1, stdin)" for name in takes)}) {{
        {prefix}_forward({", ".join(size)});
        {" ".join(f"fwrite({name}, {size[name]}, 1, stdout);" for name in gives)}
    }}
    {" ".join(f"free({name});" for name in size)}
    return (int){prefix}_self_check();
}}""")
        lines.append("int main(int count, char **words) {")
        lines += [f'if (!strcmp(words[count - 1], "{p}")) return run_{p}();' for p in models]
        self.source.write_text("\n".join([*lines, "return 255;", "}", ""]))

    def build(self, *flags, compiler="gcc"):
        self._built = compile_c(compiler, self.source, *flags, "-lm")
        return self

    def __call__(self, prefix, x, wrong=0):
        model = self._models[prefix]
        signature, count = model._engine.signature, len(leaves(x)[0])
        given = zip(leaves(x), signature.inputs, strict=True)
        arrays = [np.array(a, np.int32 if spec.is_index else np.float32) for a, spec in given]
        rows = np.hstack([array.reshape(count, -1).view(np.int32) for array in arrays])
        # The leak check needs ptrace, which containers often forbid, and nothing here can leak.
        options = {"ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run(
            [self._built, prefix], input=rows.tobytes(), capture_output=True, env=options
        )
        assert (done.returncode, done.stderr.decode()) == (wrong, "")
        shapes = [spec.shape for spec in signature.outputs]
        table = np.frombuffer(done.stdout, np.float32).reshape(count, -1)
        parts = np.split(table, np.cumsum([*map(math.prod, shapes)])[:-1], 1)
        outputs = (part.reshape(count, *shape) for part, shape in zip(parts, shapes, strict=True))
        return nested_as(model.output_shape, outputs)
