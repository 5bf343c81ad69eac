"""Runs batches side by side, one to a core. That scales far better than threads inside small tensor operations."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Self, TypeVar

import numpy as np
import torch

from openmmfalcon.machine import allowed_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

_starting = threading.Lock()


def torch_generator(seed: np.random.SeedSequence, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator whose whole state comes from `seed`."""
    return torch.Generator(device).manual_seed(int(seed.generate_state(1, np.uint64)[0]))


class Workers:
    """As many threads as the user and the machine allow, each running torch on one core."""

    def __init__(self, most: int) -> None:
        # Once it has freed a block this large, glibc reuses the batches' memory and stops faulting in new pages.
        torch.empty(31 << 20, dtype=torch.uint8)
        # Setting a thread's own count also sets the default of later threads, so that is put back at once.
        with _starting:
            allowed = torch.get_num_threads()
            self.count = min(allowed_threads(), most)
            self._pool = ThreadPoolExecutor(self.count)
            all_started = threading.Barrier(self.count)

            def use_one_core(_: int) -> None:
                torch.get_num_threads()
                torch.set_num_threads(1)
                torch.set_flush_denormal(True)
                all_started.wait()

            try:
                self.map(use_one_core, range(self.count))
            finally:
                all_started.abort()
                torch.set_num_threads(allowed)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """`function` of each item, in order."""
        return list(self.stream(function, items))

    def stream(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """As `map`, but each result comes as soon as it is ready."""
        return self._pool.map(function, items)

    def run(self, *tasks: Callable[[], Result]) -> list[Result]:
        """The result of each task, in order."""
        return self.map(lambda task: task(), tasks)

    def wait(self) -> None:
        """Drop the tasks that have not started, and wait for the rest. No more can be given after this."""
        self._pool.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.wait()
