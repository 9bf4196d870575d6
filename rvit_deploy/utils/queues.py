"""The queue between two of our threads."""

import math
import threading
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class ClosableQueue(Generic[T]):
    """Closing it wakes every thread that waits on it. What it holds can still be taken.

    To look at `items`, or to drop some, hold `changed`.
    """

    def __init__(self, limit: float = math.inf) -> None:
        self.items, self.changed = deque[T](), threading.Condition()
        self._limit, self.is_closed = limit, False

    def put(self, item: T, *, wait: bool = True) -> bool:
        """False if it is closed or, without `wait`, full."""
        with self.changed:
            self.changed.wait_for(lambda: self.is_closed or not wait or len(self.items) < self._limit)
            if self.is_closed or len(self.items) >= self._limit:
                return False
            self.items.append(item)
            self.changed.notify_all()
            return True

    def take(self, most: int | None = None, wait_seconds: float | None = 0) -> list[T]:
        """The oldest items, or none if none comes in time. None waits until one does, or it is closed."""
        with self.changed:
            self.changed.wait_for(lambda: self.items or self.is_closed, wait_seconds)
            self.changed.notify_all()
            return [self.items.popleft() for _ in range(len(self.items))[:most]]

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify_all()
