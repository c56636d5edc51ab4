"""What is known about keys and targets.

It is kept under stable ids, and holds no setting, so it outlives a config. The decision only
reads it. The scheduler writes it, and holds the state's lock around both.
"""

from collections import Counter

from resilience.policy.blocks import Blocks
from resilience.policy.circuit import Circuits
from resilience.policy.pacing.pacer import Pacer
from resilience.policy.providers import Provider
from resilience.policy.queues import SLOTS, Queues
from resilience.policy.selection import Rotation
from resilience.policy.statistics import Statistics
from resilience.state.memory import State


class Health:
    def __init__(self, state: State) -> None:
        self.state = state
        self.blocks = Blocks(state)
        self.circuits = Circuits(state)
        self.pacer = Pacer(state.is_shared)
        self.queues = Queues()
        self.rotation = Rotation()
        self.statistics = Statistics(state)
        self.in_flight: Counter[str] = Counter()  # At the providers that limit it.

    def is_full(self, provider: Provider, arrival: int, now: float) -> bool:
        return provider.max_in_flight is not None and (
            self.in_flight[provider.site] >= provider.max_in_flight
            or any(
                self.queues.has_calls_ahead(queue, arrival, now)
                for queue in tuple(self.queues)
                if queue.key == SLOTS and f" {provider.site} " in f" {queue.site} "
            )
        )

    def reset(self) -> None:
        self.blocks.limited_paths.clear()
        self.circuits.outages.clear()
        self.pacer.reset()
        self.statistics.targets.clear()
