"""Print what each stage of the compiler makes of a net.

python -m tools.stages "mx.Linear(4, 16) >> mx.ReLU()" graph loops kernels llvm --train "mx.SGD()"
"""

import argparse

import numpy as np

import minidx as mx
from minidx.compiler.backends.native import executable, target
from minidx.compiler.backends.native.layout import Move
from minidx.compiler.backends.native.vectorized_kernel import ROW, VectorizedKernel
from minidx.compiler.c.expressions import CExpressions
from minidx.compiler.c.writer import Writer, affine
from minidx.compiler.graph import opset
from minidx.compiler.loops import ir
from minidx.compiler.loops.lowering import lower
from minidx.models import passes
from minidx.models.model import engine_of
from minidx.training.trainer import step_of

AVX2 = target.Target.of("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma")


def program_of(net, optimizer=None):
    """Inference or, with an optimizer, a training step on the mean squared error."""
    model = net.build(backend="numpy")
    x, y = np.zeros(model.input_shape), np.zeros(model.output_shape)
    if optimizer is None:
        model(x[None])
        return program_in(engine_of(model).function(passes.forward))
    trainer = mx.Trainer(model, mx.MSE(), optimizer)
    trainer.step(x, y)
    return program_in(step_of(trainer))


def program_in(function):
    """The program of a function that has been traced once."""
    (traced,) = function.traces.values()
    return traced.executable.program


def graph(program):
    names = {node: f"%{k}" for k, node in enumerate(program.nodes())}
    for node, name in names.items():
        op = node.op
        text = f"Stored({op.name!r})" if isinstance(op, opset.Stored) else repr(op)
        text = op.function if isinstance(op, opset.Elementwise) else text
        operands = "".join(f" {names[operand]}" for operand in node.inputs)
        yield f"{name} = {text}{operands}  # {'each row, ' * node.batched}{node.shape}"
    yield from (f"{name} <- {names[node]}" for name, node in program.results.items())
    yield from (f"{at.arena} {at.name} <- {names[node]}" for at, node in program.writes.items())


class _Pseudocode(Writer):
    def __init__(self):
        super().__init__(CExpressions("float"))
        self._temporaries = {}

    def element(self, access, *, writes=False):
        buffer = access.buffer
        name = buffer.label or buffer.name
        name = name or self._temporaries.setdefault(buffer, f"t{len(self._temporaries)}")
        index = affine(access.offset, {f"i{k}": n for k, n in enumerate(access.strides)})
        return f"{name}{'[row]' * buffer.batched}[{index}]"

    def position(self, step):
        return "position" if isinstance(step, ir.Counter) else "rows"


def _for(shape, first, rows):
    counters = ["each row"] * rows + [f"i{k} < {n}" for k, n in enumerate(shape, first)]
    return f"for {', '.join(counters)}" if counters else "once"


def loops(program):
    w = _Pseudocode()
    for nest in lower(program):
        if isinstance(nest, ir.Sparse):
            w.line(f"{nest.kind} {w.element(nest.dense)} by {w.element(nest.indices)}")
            continue
        with w.block(_for(nest.shape, 0, nest.batched)):
            if reduction := nest.reduction:
                with w.block(_for(reduction.shape, len(nest.shape), reduction.over_rows)):
                    w.add_term(reduction, reduction.kind)
            w.finish(nest, reduction.kind if reduction else "")
    return w.lines


def kernels(program, machine=AVX2):
    plan, _ = executable.generate(program, machine, 4)
    for phase in plan.phases:
        yield f"phase, shared among threads by {'rows' if phase.batched else 'results'}:"
        for step in phase.steps:
            if isinstance(step, Move):
                yield f"    transpose {step.size} values a row"
            elif isinstance(step, VectorizedKernel):
                kernel, lanes = step.kernel, "rows" if step.lanes == ROW else f"i{step.lanes - 2}"
                kind = f"{kernel.reduction.kind} into" if kernel.reduction else "elementwise on"
                block = step.blocks[2 : 2 + len(kernel.shape)]
                yield f"    {kind} {kernel.shape}: {step.width} lanes of {lanes}, blocks of {block}"
            else:
                yield f"    {step.kind} in strips of {step.strip}"


def llvm(program, machine=AVX2):
    return executable.generate(program, machine, 4)[1].splitlines()


STAGES = {stage.__name__: stage for stage in (graph, loops, kernels, llvm)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("net", help="a Python expression")
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--train", metavar="OPTIMIZER", help="show a training step")
    parser.add_argument("--host", action="store_true", help="compile for this CPU, not for AVX2")
    given = parser.parse_args()
    program = program_of(eval(given.net), given.train and eval(given.train))
    for name in given.stages:
        machine = [target.host()] * (given.host and name in ("kernels", "llvm"))
        print(*STAGES[name](program, *machine), sep="\n")


if __name__ == "__main__":
    main()
