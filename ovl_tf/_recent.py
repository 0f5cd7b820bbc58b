"""A bounded cache."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class Recent(Generic[Key, Item]):
    """Keeps the newest items. Threads may share it: at worst, an item is made twice."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Key, Item] = OrderedDict()
        self.get = self._items.get

    def setdefault(self, key: Key, item: Item) -> Item:
        item = self._items.setdefault(key, item)
        if len(self._items) > self._capacity:
            with contextlib.suppress(KeyError):
                self._items.popitem(last=False)
        return item
