"""Which requests of an unwrapped client go through an installed policy, and how."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from resilience.calls.function import is_in_function
from resilience.clients.http import Wrapping
from resilience.clients.repeats import guard_against_repeats
from resilience.config.urls import origin_of
from resilience.policy.providers import Providers
from resilience.transport import compat
from resilience.transport.connections import ClientConnections, connections_under
from resilience.transport.outgoing import IS_ATTEMPT

if TYPE_CHECKING:
    import httpx

_DEEPEST_NESTING = 4  # Of transports within transports. It also ends a circle of them.


def diversion_for(
    wrapping: Wrapping, client: compat.Client, url: httpx.URL, own: object
) -> compat.Diversion | None:
    is_protected = is_in_function.get() or _has_policy(own)
    if is_protected or not _is_provider(wrapping.engine.setup.providers, url):
        return None
    return _ToPolicy(wrapping, client, own)


def _is_provider(providers: Providers, url: httpx.URL) -> bool:
    try:
        origin = origin_of(f"{url.scheme}://{url.netloc.decode()}")
    except ValueError:  # The client reports a bad URL in its own way.
        return False
    provider = providers.match(origin, url.raw_path.partition(b"?")[0].decode(), None)
    return providers.by_name.get(provider.name) is provider


def _has_policy(transport: object, depth: int = _DEEPEST_NESTING) -> bool:
    """A policy's transport may lie inside another, such as one that logs or traces."""
    if connections_under(transport):
        return True
    return depth > 0 and any(
        _has_policy(part, depth - 1)
        for part in tuple(getattr(transport, "__dict__", {}).values())
        if hasattr(type(part), "handle_request") or hasattr(type(part), "handle_async_request")
    )


class _ToPolicy(compat.Diversion):
    own: Any

    def __init__(self, wrapping: Wrapping, client: compat.Client, own: object) -> None:
        self._wrapping, self._client, self.own = wrapping, client, own

    def handle_request(self, request: httpx.Request) -> Any:
        if IS_ATTEMPT in request.extensions:
            return self.own.handle_request(request)
        transport = self._wrapping.transport(ClientConnections(self._client))
        with guard_against_repeats(request, self._wrapping.engine) as note:
            return note(transport.handle_request(request))

    async def handle_async_request(self, request: httpx.Request) -> Any:
        if IS_ATTEMPT in request.extensions:
            return await self.own.handle_async_request(request)
        transport = self._wrapping.transport(ClientConnections(self._client))
        with guard_against_repeats(request, self._wrapping.engine) as note:
            return note(await transport.handle_async_request(request))
