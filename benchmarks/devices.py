"""Exported C on emulated Cortex-M cores: flash, RAM, and instructions, which are not cycles."""

import math
import tempfile
from pathlib import Path

import minidx as mx
from benchmarks import cortex_m, tiny_nets
from benchmarks.timing import print_table
from minidx.compiler.graph import opset
from minidx.compiler.graph.traversal import terms
from minidx.export.freezing import freeze
from minidx.export.graph import exportable

NETS = {
    "ds-cnn": tiny_nets.ds_cnn(),
    "autoencoder": tiny_nets.autoencoder(),
    "ds-cnn, odd sizes": tiny_nets.ds_cnn((1, 41, 13), (9, 3), 59, 11),
    "autoencoder, odd sizes": tiny_nets.autoencoder(613, 119, 7),
}
# CMSIS-NN 7's int8 functions, called directly and counted in the same way.
CMSIS_NN = {
    "ds-cnn": {"flash": 50_232, "ram": 18_300, "M4F": 7_838_522, "M0+": 28_989_627},
    "autoencoder": {"flash": 276_428, "ram": 1_824, "M4F": 579_217, "M0+": 1_758_396},
}
FORMS = {
    "int8": ("net_int8_forward_raw", "int8_t", {"integers": "int8", "activations": "int8"}),
    "int8, 16-bit activations": ("net_int8_forward_raw", "int16_t", {"integers": "int8"}),
    "float": ("net_forward", "float", {}),
}


def _multiplications(model):
    products = (x for x in freeze(exportable(model)).nodes() if isinstance(x.op, opset.Contract))
    return sum(math.prod(x.shape) * terms(x) for x in products)


def figures(name, form, folder):
    model, (function, kind, options) = NETS[name].build(backend="numpy"), FORMS[form]
    x = tiny_nets.rows_for(model, 50)
    mx.export_c(model, folder / "net.h", **options, calibration=x if options else None)
    (folder / "main.c").write_text(
        f'#include "net.h"\n{kind} given[{x[0].size}], found[{math.prod(model.output_shape)}];\n'
        f"void call(void) {{ {function}(given, found); }}\n"
    )
    given = (x[0] * 30).astype(kind.removesuffix("_t")) if options else x[0]
    runs = {
        core: cortex_m.run(core, folder / "main.c", given.tobytes())
        for core in [*cortex_m.CORES][: 1 + bool(options)]
    }
    sizes = {"flash": runs["M4F"].flash, "ram": runs["M4F"].ram}
    return sizes | {core: run.instructions for core, run in runs.items()}


def _row(name, form, folder):
    found, peer = figures(name, form, folder), CMSIS_NN.get(name, {}) if form == "int8" else {}
    cells = [f"{n:,}" + (f" ({n / peer[key]:.2f})" if peer else "") for key, n in found.items()]
    each = f"{found['M4F'] / _multiplications(NETS[name].build(backend='numpy')):.2f}"
    return [f"{name}, {form}", *cells, *[""] * (4 - len(cells)), each]


def main(names=None):
    header = [
        "In brackets: over CMSIS-NN's",
        "Flash",
        "RAM",
        "M4F",
        "M0+",
        "M4F, for each multiply-add",
    ]
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            header, (_row(name, form, Path(folder)) for name in names or NETS for form in FORMS)
        )
