"""Scheduling loop nests, and fusing each elementwise nest into its producer.

Nests are grouped into phases, which alternate between batched nests, whose rows are independent,
and unbatched ones. A bias and an activation fuse into their matrix product, and an optimizer's
update fuses into the reduction that computes its gradient.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from minidx.compiler.loops import ir
from minidx.compiler.loops.ir import Buffer, Kernel, Listing, Nest, Store

# In instructions. LLVM's compile time is quadratic in a loop's body. Cutting a long chain also
# gives identical kernels, which are compiled once.
_MAX_BODY = 128


@dataclass(frozen=True)
class Job:
    """A nest, with the fills that must run just before it."""

    nest: Nest
    fills: tuple[Kernel, ...] = ()


def fuse(jobs: Sequence[Job]) -> list[Nest]:
    """`jobs` are in topological order, and read stored buffers as they were before the batch."""
    needs = _dependencies(jobs)
    merged: list[Job] = []
    home: dict[int, int] = {}
    for number in _order(jobs, needs):
        job, hosts = jobs[number], sorted(home[earlier] for earlier in needs[number])[-1:]
        if hosts and not _sources(merged[-1]).isdisjoint(_sources(job)):
            hosts.append(len(merged) - 1)
        for host in hosts:
            if both := _fused(merged[host], job):
                merged[host], home[number] = both, host
                break
        else:
            home[number] = len(merged)
            merged.append(job)
    nests = [nest for job in merged for nest in (*job.fills, job.nest)]
    read = {access.buffer for nest in nests for access in nest.reads}
    nests = [_without_dead_stores(nest, read) for nest in nests]
    # Drop dead nests, as when only one part of a concat, or the inside of padding, is read.
    return _with_safe_writes([nest for nest in nests if nest.writes])


def _sources(job: Job) -> set[Buffer]:
    return {access.buffer for access in job.nest.reads if access.buffer.size > 1}


def _dependencies(jobs: Sequence[Job]) -> list[set[int]]:
    writers: defaultdict[Buffer, list[int]] = defaultdict(list)
    needs = []
    for number, job in enumerate(jobs):
        needs.append({k for access in job.nest.reads for k in writers[access.buffer]})
        for access in job.nest.writes:
            if access.buffer.kind != "stored":
                writers[access.buffer].append(number)
    return needs


def _order(jobs: Sequence[Job], needs: Sequence[set[int]]) -> list[int]:
    """List scheduling by phase. Within a phase, scalars and then elementwise nests go first, so
    that an epilogue's inputs are ready when its reduction runs."""
    ranks: list[tuple[int, bool, bool, int]] = []
    followers: list[list[int]] = [[] for _ in jobs]
    for number, job in enumerate(jobs):
        phase = max((ranks[earlier][0] for earlier in needs[number]), default=0)
        phase += phase % 2 != job.nest.batched
        reduces = not isinstance(job.nest, Kernel) or job.nest.reduction is not None
        ranks.append((phase, bool(job.nest.shape), reduces, number))
        for earlier in needs[number]:
            followers[earlier].append(number)
    waiting = [len(earlier) for earlier in needs]
    ready = sorted(rank for rank, count in zip(ranks, waiting, strict=True) if not count)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[-1])
        for number in followers[order[-1]]:
            waiting[number] -= 1
            if not waiting[number]:
                heapq.heappush(ready, ranks[number])
    return order


def _fused(first: Job, second: Job) -> Job | None:
    a, b = first.nest, second.nest
    if not isinstance(a, Kernel) or not isinstance(b, Kernel) or b.reduction:
        return None
    if len(a.body) + len(b.body) > _MAX_BODY:
        return None
    stores = [store for store in a.stores if store.target.buffer.kind != "stored"]
    written = {store.target.buffer for store in stores}
    values: dict[ir.Instruction, int] = {s.target: s.value for s in stores if not s.accumulates}
    reads_elsewhere = any(read.buffer in written and read not in values for read in b.reads)
    if (a.shape, a.batched) != (b.shape, b.batched) or reads_elsewhere:
        return None
    listing = Listing()
    listing.extend(a.body)
    places = listing.extend(b.body, values.get)
    added = tuple(replace(store, value=places[store.value]) for store in b.stores)
    return Job(replace(a, body=listing.code, stores=a.stores + added), first.fills + second.fills)


def _without_dead_stores(nest: Nest, read: set[Buffer]) -> Nest:
    if not isinstance(nest, Kernel):
        return nest
    stores = (
        s for s in nest.stores if s.target.buffer.kind != "temporary" or s.target.buffer in read
    )
    return replace(nest, stores=tuple(stores))


def _with_safe_writes(nests: list[Nest]) -> list[Nest]:
    """Resolve write-after-read hazards: defer a store through a temporary while the old value is
    still needed."""
    last_read = {access.buffer: k for k, nest in enumerate(nests) for access in nest.reads}
    copies: list[Nest] = []

    def safe(store: Store, nest: Kernel, position: int) -> Store:
        target = store.target
        others = ir.loads(nest.term) + [read for read in ir.loads(nest.body) if read != target]
        is_needed = last_read.get(target.buffer, -1) > position or any(
            read.buffer is target.buffer for read in others
        )
        if target.buffer.kind != "stored" or not is_needed:
            return store
        draft = replace(
            target,
            buffer=Buffer("temporary", target.buffer.size, nest.batched, target.buffer.dtype),
        )
        copies.append(Kernel(nest.shape, nest.batched, None, (draft,), (Store(target, 0),)))
        return replace(store, target=draft)

    for position, nest in enumerate(nests):
        if isinstance(nest, Kernel):
            stores = tuple(safe(store, nest, position) for store in nest.stores)
            nests[position] = replace(nest, stores=stores)
    return nests + copies
