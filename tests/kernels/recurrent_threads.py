"""Runs an interpreted kernel's programs in threads, so that they can wait for one another.

One thread runs at a time, and gives way only when it polls a counter. So each program gets as far ahead of
the others as the kernel's barriers let it, and every run is the same.
"""

import collections
import functools
import inspect
import math
import threading

import triton.language as tl  # noqa: F401  (the interpreter looks for it among a kernel's globals)
from triton.runtime.interpreter import interpreter_builder as builder


class Threads:
    """Takes over `kernel`. Programs whose grid index is in `stalled` never run."""

    def __init__(self, monkeypatch, kernel):
        self.grids, self.stalled = [], []
        self._turns, self._threads, self._errors = collections.deque(), [], []
        program, self._atomic = kernel.rewrite(), builder.create_atomic_rmw

        @functools.wraps(program)
        def start(**arguments):
            self._start(functools.partial(program, **arguments))

        start.__signature__ = inspect.signature(program)
        monkeypatch.setattr(kernel, "rewrite", lambda: start)
        monkeypatch.setattr(builder, "create_atomic_rmw", self._poll)
        monkeypatch.setattr(builder, "create_inline_asm", self._assemble)

    def _start(self, program):
        self._turns.append(turn := threading.Semaphore(0))
        self._threads.append(threading.Thread(target=self._run, args=(program, turn, builder.grid_idx)))
        if len(self._threads) < math.prod(builder.grid_dim):
            return
        self.grids.append(builder.grid_dim)
        threads, self._threads = self._threads, []
        for thread in threads:
            thread.start()
        self._turns[0].release()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def _run(self, program, turn, index):
        turn.acquire()
        builder.grid_idx = index
        try:
            if index not in self.stalled:
                program()
        except Exception as error:
            self._errors.append(error)
        self._turns.popleft()
        if self._turns:
            self._turns[0].release()

    def _poll(self, operation, pointer, value, *rest):
        if self._errors:  # as a trap does, one program's failure ends them all
            raise self._errors[0]
        if not value.data.any():
            index, turn = builder.grid_idx, self._turns[0]
            self._turns.rotate(-1)
            self._turns[0].release()
            turn.acquire()
            builder.grid_idx = index
        return self._atomic(operation, pointer, value, *rest)

    def _assemble(self, text, *rest):
        raise RuntimeError(f"the kernel ran `{text}`")
