"""The time source and sleeper."""

import time
from typing import Protocol

from resilience.runtime.signals import Signal


class Clock(Protocol):
    def monotonic(self) -> float:
        """Seconds that only go forward, for blocks and deadlines."""

    def time(self) -> float:
        """Seconds since the epoch, for the dates that providers state."""

    def sleep(self, seconds: float, wake: Signal) -> None:
        """Return after `seconds`, or as soon as `wake` is set."""

    async def asleep(self, seconds: float, wake: Signal) -> None:
        """The same, without blocking the event loop."""


class SystemClock:
    def monotonic(self) -> float:
        return time.monotonic()

    def time(self) -> float:
        return time.time()

    def sleep(self, seconds: float, wake: Signal) -> None:
        wake.wait(seconds)

    async def asleep(self, seconds: float, wake: Signal) -> None:
        await wake.await_set(seconds)


# What another call, thread or process will do is waited for on this, whatever the policy's clock.
REAL_TIME = SystemClock()
