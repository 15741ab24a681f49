"""A cache of stored arrays, for a caller that makes many passes over the same videos."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import attrs

from selftrain.io.features.arrays import Frames
from selftrain.io.features.store import FeatureStore


@attrs.define
class _ReadCache:
    free_bytes: int
    frames: dict[tuple[FeatureStore, str], Frames] = attrs.field(factory=dict)


_active_cache: ContextVar[_ReadCache | None] = ContextVar("read_cache", default=None)


@contextlib.contextmanager
def cache_reads(capacity_bytes: int) -> Iterator[None]:
    """Within the block, keep the first `capacity_bytes` that this thread's `read_frames` reads."""
    with _active_cache.set(_ReadCache(capacity_bytes)):
        yield


def read_frames(store: FeatureStore, key: str) -> Frames:
    """Return `store.read(key)`, or a copy of the cached result."""
    if (cache := _active_cache.get()) is None:
        return store.read(key)
    if (store, key) not in cache.frames:
        frames = store.read(key)
        if frames.nbytes > cache.free_bytes:
            return frames
        cache.free_bytes -= frames.nbytes
        cache.frames[store, key] = frames
    return cache.frames[store, key].copy()
