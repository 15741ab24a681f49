"""Changing process-wide state from several threads without holding a lock while they run."""

import contextlib
import threading
from collections.abc import Callable


class SharedContext:
    """A reference-counted context manager: the first block enters it and the last block exits it.

    Blocks of different threads do not nest, so they cannot each restore the state that they saved.
    """

    def __init__(self, factory: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._factory = factory
        self._lock = threading.Lock()
        self._stack = contextlib.ExitStack()
        self._block_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._block_count == 0:
                self._stack.enter_context(self._factory())
            self._block_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._block_count -= 1
            if self._block_count == 0:
                self._stack.close()
