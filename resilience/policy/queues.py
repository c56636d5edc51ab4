"""Queues of the calls that wait for the same keys.

Calls stand in order of priority and then of arrival, which puts a rejected call in front of newer
ones. Only the first watches the time, and it wakes the next as it leaves, so a call's cost does not
grow with the queue.

An event loop can be blocked or stopped while its calls are queued. So a queue keeps one lane for
each thread or event loop. The first call of each lane looks up now and then, and a lane whose
first call has missed its turn holds no one up.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from math import inf
from operator import attrgetter

from resilience.runtime.signals import Signal
from resilience.state.records import Scope

SLOTS = "slots"  # The key of a queue whose calls wait for room under `max_in_flight`.
_OVERDUE = 1.0  # A working event loop is never this late.
_LOOK_UP_EVERY = 2.0  # This bounds what a stuck lane costs the others.
_by_arrival = attrgetter("arrival")


class Waiter:
    """One call that is waiting, in a queue or on a circuit."""

    queue: Scope | None = None
    circuit: Scope | None = None
    is_untried = False  # It has not tried the circuit's target.
    due = inf  # When it should next act. It is never, while it waits to be woken.

    def __init__(self, arrival: int, lane: Hashable, wake: Signal) -> None:
        self.arrival = arrival
        self.lane = lane
        self.wake = wake


class Queues(dict[Scope, dict[Hashable, list[Waiter]]]):
    """The lanes of each queue that has a call in it."""

    def lengths(self) -> dict[Scope, int]:
        return {queue: sum(map(len, lanes.values())) for queue, lanes in self.items()}

    def has_calls_ahead(self, queue: Scope, arrival: int, now: float) -> bool:
        return any(first.arrival < arrival for first in self._live_heads(queue, now))

    def _live_heads(self, queue: Scope, now: float) -> Iterator[Waiter]:
        lanes = self.get(queue, {}).values()
        return (lane[0] for lane in lanes if lane[0].due + _OVERDUE > now)

    def join(self, waiter: Waiter, queue: Scope, due: float, now: float) -> float:
        """Returns the longest that the call should sleep before it looks up."""
        if waiter.queue != queue:
            self.leave(waiter, now)
            waiter.queue = queue
            lanes = self.setdefault(queue, {})
            insort(lanes.setdefault(waiter.lane, []), waiter, key=_by_arrival)
        waiter.due = due
        if due < inf or self[queue][waiter.lane][0] is not waiter:
            return inf
        if self.has_calls_ahead(queue, waiter.arrival, now):
            self.wake_first(queue, now, only_if_asleep=True)
        return _LOOK_UP_EVERY

    def leave(self, waiter: Waiter, now: float) -> None:
        queue, waiter.queue = waiter.queue, None
        if queue is None or waiter.lane not in self.get(queue, ()):
            return  # A forked child starts with no queues.
        lanes = self[queue]
        lane = lanes[waiter.lane]
        index = bisect_left(lane, waiter.arrival, key=_by_arrival)
        del lane[index]
        if not lane:
            del lanes[waiter.lane]
        elif index == 0:
            _wake(lane[0], now)
        if not lanes:
            del self[queue]
        self.wake_first(queue, now, only_if_asleep=True)

    def wake_first(self, queue: Scope, now: float, only_if_asleep: bool = False) -> None:
        first = min(self._live_heads(queue, now), key=_by_arrival, default=None)
        if first and (first.due == inf or not only_if_asleep):
            _wake(first, now)

    def offer_slots(self, now: float) -> None:
        for queue in tuple(self):
            if queue.key == SLOTS:
                self.wake_first(queue, now)

    def wake_all(self) -> None:
        for lanes in self.values():
            for lane in lanes.values():
                lane[0].due = inf  # What it was waiting for may be over.
                lane[0].wake.set()


def _wake(waiter: Waiter, now: float) -> None:
    waiter.due = min(waiter.due, now)
    waiter.wake.set()
