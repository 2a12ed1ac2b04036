"""A dict for caches in memory, which must not grow for ever."""

from __future__ import annotations

from itertools import islice
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedDict(dict[Key, Value]):
    """Holds at most `limit` items. When it is full, `cache[key] = value` drops the oldest quarter.

    Reading is a plain dict's, and so costs nothing on the path of each call.
    """

    __slots__ = ("limit",)

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def __setitem__(self, key: Key, value: Value) -> None:
        if len(self) >= self.limit and key not in self:
            # Many at once, since finding the first item passes over all that have been deleted.
            for old in list(islice(self, len(self) - self.limit * 3 // 4)):
                self.pop(old, None)  # another thread may have dropped it
        super().__setitem__(key, value)
