"""Print the tables of docs/performance.md: `python -m benchmarks [PART ...] [--only NAME ...]`."""

import argparse
import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.timing import use_cores

PARTS = (
    "train",
    "threads",
    "bfloat16",
    "step",
    "compiled",
    "operators",
    "tuples",
    "sequences",
    "streams",
    "evaluators",
    "sweep",
    "infer",
    "tiny",
    "onnx",
    "devices",
    "start",
    "memory",
    "sklearn",
    "mypy",
)


def hold_to_avx2():
    """Every library that loads from now on runs what it would without AVX-512."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("hide_avx512.c"), f"{folder}/hide_avx512.so"
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
        if ctypes.CDLL(library).hide_avx512():
            raise SystemExit("--avx2 needs Linux, and cpuid_fault among the flags in /proc/cpuinfo")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--only", nargs="+", help="the workloads to train; by default all")
    parser.add_argument("--chart", help="an SVG file to draw the training table in")
    parser.add_argument("--tables", metavar="FOLDER", help="run the tables in this folder instead")
    parser.add_argument("--models", metavar="FOLDER", help="ONNX files for the part onnx to run")
    parser.add_argument("--avx2", action="store_true", help="hold minidx and the peers to AVX2")
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")

    # Before the peers load, since they size their thread pools and pick their kernels then.
    use_cores(1)
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ["MINIDX_CACHE_DIR"] = ""
    if arguments.avx2:
        hold_to_avx2()
    if arguments.tables:
        from benchmarks import tables

        tables.main(arguments.tables, arguments.only)
        return
    from benchmarks import (
        chart,
        compiled,
        devices,
        evaluators,
        inference,
        memory,
        mypy_time,
        onnx_files,
        operators,
        sequences,
        sklearn_fit,
        startup,
        sweep,
        training,
        tuples,
        workloads,
    )

    names = arguments.only or list(workloads.WORKLOADS)
    if "train" in parts:
        results = training.against_peers(names)
        if arguments.chart:
            chart.draw(results, arguments.chart)
    if "threads" in parts:
        training.with_threads(arguments.only or ["mnist", "lenet", "nnue"])
    if "bfloat16" in parts:
        training.in_bfloat16(arguments.only or ["digits", "mnist", "lenet"])
    if "step" in parts:
        training.from_python()
    if "compiled" in parts:
        compiled.main(arguments.only)
    if "operators" in parts:
        operators.main()
    if "tuples" in parts:
        tuples.main()
    if "sequences" in parts:
        sequences.training(arguments.only)
        sequences.growth()
    if "streams" in parts:
        sequences.streams()
    if "evaluators" in parts:
        evaluators.main()
    if "sweep" in parts:
        sweep.main(arguments.only)
    if "infer" in parts:
        inference.against_onnxruntime()
    if "tiny" in parts:
        inference.on_tiny_nets(arguments.only)
    if "onnx" in parts:
        onnx_files.exports(arguments.only)
    if "onnx" in parts and arguments.models:
        onnx_files.imports(arguments.models)
    if "devices" in parts:
        devices.main(arguments.only)
    if "start" in parts:
        startup.first_epoch()
        startup.large_nets()
    if "memory" in parts:
        memory.growth()
    if "sklearn" in parts:
        sklearn_fit.main()
    if "mypy" in parts:
        mypy_time.main()


main()
