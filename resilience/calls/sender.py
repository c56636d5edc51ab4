"""What the loop needs from the thing that it repeats: an HTTP request, or a user's function."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

from resilience.calls.attempt import Attempt
from resilience.calls.engine import Engine, Setup
from resilience.dialects.bodies import RequestBody
from resilience.dialects.endpoints import Kind
from resilience.errors import ResilienceError
from resilience.failures.reasons import Failure
from resilience.policy.targets import Target
from resilience.repair.draft import Change
from resilience.runtime.drivers import Driver

T = TypeVar("T")


class Sender(ABC, Generic[T]):
    """The defaults suit a sender that can't look into what it sends."""

    engine: Engine
    setup: Setup
    driver: Driver
    kind: Kind
    body = RequestBody(b"")  # What is to be sent, in the caller's format. Compaction replaces it.
    url: object = None
    is_stream = False
    signs = False  # It puts a cloud's own credentials on the request.

    @abstractmethod
    async def send(self, attempt: Attempt[T]) -> None:
        """Send once, and set the attempt's status, result and failure. Errors may be raised."""

    @abstractmethod
    def why_not_again(self, attempt: Attempt[T], failure: Failure) -> str | None:
        """Why it would be unsafe to send the request again after this failure."""

    def prepare(self, target: Target) -> str | None:
        """Make the request for a target, or say why it can't be made."""
        return None

    def is_safe_to_hedge(self) -> bool:
        """Whether two copies may be in flight at once, and the loser be stopped."""
        return False

    def mend(self, attempt: Attempt[T], failure: Failure) -> bool:
        """Change the target's request as its rejection asks, if that is possible."""
        return False

    def confirm(self, attempt: Attempt[T]) -> list[Change]:
        """Keep the repairs that led to this answer, and return those that are new."""
        return []

    def secrets(self) -> Iterable[str]:
        """The keys that it may carry."""
        return self.setup.providers.secrets

    def error(self, kind: type[ResilienceError], message: str) -> Exception:
        """One of our exceptions, in a form that the caller's client lets through."""
        return kind(message)
