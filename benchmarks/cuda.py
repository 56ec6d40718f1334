"""A step inside `fit` on a GPU, beside PyTorch on the same one: `python -m benchmarks.cuda`."""

import dataclasses
import math

import torch

import minidx as mx
from benchmarks.peers import torch_parts
from benchmarks.timing import micros, print_table, race
from benchmarks.workloads import WORKLOADS

TARGET = 3
EAGER, GRAPHS = "PyTorch eager", "PyTorch, CUDA graphs"
TIMED = (
    WORKLOADS["mnist"],
    dataclasses.replace(WORKLOADS["lenet"], steps=200),
    dataclasses.replace(WORKLOADS["nnue"], batch_size=16_384, steps=32),
)


def captured(step, size):
    """`step` as a graph. PyTorch wants it warmed up on another stream first."""
    rows, side = torch.arange(size, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(rows)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(rows)

    def replay(chosen):
        rows.copy_(chosen)
        graph.replay()

    return replay


def in_torch(workload, model, x, y, *, as_graph):
    """The first batch's loss, and a function that trains for some epochs, all on the device."""
    net, loss, _, x, y = torch_parts(workload, model, x, y)
    net, x, y, size = net.cuda(), x.cuda(), y.cuda(), workload.batch_size
    optimizer = torch.optim.Adam(net.parameters(), 1e-3, fused=True, capturable=as_graph)
    with torch.no_grad():
        first_loss = loss(net(x[:size]), y[:size]).item()

    def eager(rows):
        optimizer.zero_grad()
        loss(net(x[rows]), y[rows]).backward()
        optimizer.step()

    step = captured(eager, size) if as_graph else eager

    def train(epochs):
        for _ in range(epochs):
            for rows in torch.randperm(len(x), device=x.device).split(size):
                step(rows)
        torch.cuda.synchronize()

    return first_loss, train


def step_times(workload):
    (x, y), model, size = workload.data(), workload.net.build(backend="cuda"), workload.batch_size
    loss, _ = model.loss_and_grads(x[:size], y[:size], workload.loss)
    trainer = mx.Trainer(model, workload.loss, mx.Adam(1e-3))
    rivals = {"minidx": lambda n: trainer.fit(x, y, epochs=n, batch_size=size, progress=False)}
    for name in (EAGER, GRAPHS):
        their_loss, rivals[name] = in_torch(workload, model, x, y, as_graph=name == GRAPHS)
        # PyTorch's convolutions keep only ten bits of each factor by default.
        if not math.isclose(their_loss, loss, rel_tol=2e-3):
            raise SystemExit(f"{workload.name}: {name}'s loss is {their_loss}, ours is {loss}")
    return {name: epoch / workload.steps for name, epoch in race(rivals).items()}


def main():
    missed = []

    def row(workload):
        times = step_times(workload)
        ratios = [times[name] / times["minidx"] for name in (EAGER, GRAPHS)]
        missed.extend([workload.name] * (ratios[0] < TARGET))
        name = f"{workload.name}, batch {workload.batch_size:,}"
        return name, *map(micros, times.values()), *(f"{ratio:.2f}x" for ratio in ratios)

    title = f"µs a step, {torch.cuda.get_device_name()}"
    print_table(
        (title, "minidx", EAGER, GRAPHS, "Against eager", "Against graphs"), map(row, TIMED)
    )
    if missed:
        raise SystemExit(f"under {TARGET} times as fast as {EAGER}: {', '.join(missed)}")


if __name__ == "__main__":
    main()
