"""Several runs at once, each on a thread, which stop together and share a progress bar."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack

from minidx.shapes import Array
from minidx.shapes.nested import T
from minidx.training.loop import Hook
from minidx.training.progress_bar import progress_bar


class _Shared(Hook):
    def __init__(self, advance: Callable[[int], object]) -> None:
        self.stop, self._advance = threading.Event(), advance

    def after_steps(self, reported: Array) -> None:
        self._advance(len(reported))
        if self.stop.is_set():
            raise KeyboardInterrupt  # Ctrl-C itself reaches only the main thread


def side_by_side(runs: Sequence[Callable[[Hook], T]], workers: int, steps: int | None) -> list[T]:
    """Call each of `runs` with a hook that it must add to its trainer. A bar counts to `steps`."""
    with ExitStack() as resources:
        hook = _Shared(lambda _: None)
        if steps is not None:
            bar = progress_bar(steps, f"{len(runs)} members")
            hook = _Shared(resources.enter_context(bar).update)
        if workers == 1:
            return [run(hook) for run in runs]
        pool = ThreadPoolExecutor(workers)
        resources.callback(pool.shutdown, cancel_futures=True)
        resources.callback(hook.stop.set)
        futures = [pool.submit(run, hook) for run in runs]
        while True:
            # With a timeout, since Windows sees no Ctrl-C in an endless wait.
            done, waiting = wait(futures, 0.1, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not waiting:
                return [future.result() for future in futures]
