"""One transport for httpx and httpx2, sync and async."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from resilience.calls.call import Call
from resilience.calls.engine import Engine
from resilience.calls.overrides import Options, in_force
from resilience.dialects.bodies import RequestBody
from resilience.errors import ConfigError
from resilience.policy.decision import GiveUp
from resilience.runtime.drivers import ASYNC, SYNC, Driver, finish
from resilience.transport.connections import Connections
from resilience.transport.delivery import deliver_answer, deliver_failure
from resilience.transport.libraries import also, library_of
from resilience.transport.routing import find_route, read_request
from resilience.transport.sender import HttpSender
from resilience.transport.uploads import load_upload

if TYPE_CHECKING:
    import httpx
    import httpx2

    # Some SDKs refuse an object with the other library among its bases, so only checkers see these.
    class _Base(  # type: ignore[misc]
        httpx.BaseTransport,
        httpx.AsyncBaseTransport,
        httpx2.BaseTransport,
        httpx2.AsyncBaseTransport,
    ): ...
else:
    _Base = object


class Transport(_Base):
    """Made by `policy.transport()`."""

    def __init__(
        self,
        engine: Engine,
        connections: Connections,
        options: Options,
        sdk_error: type[Exception] | None = None,
        owner: object = None,
    ) -> None:
        self._engine = engine
        self._resilience_connections = connections
        self._options = options
        self._sdk_error = sdk_error  # The SDK lets its subclasses through unwrapped.
        self._owner = owner  # A wrapped SDK client, whose finaliser would close them all.

    # Either library's request may come, and gets a response of the same library.
    def handle_request(self, request: Any) -> Any:
        return finish(self._handle(request, SYNC))

    async def handle_async_request(self, request: Any) -> Any:
        return await self._handle(request, ASYNC)

    async def _handle(self, original: httpx.Request, driver: Driver) -> httpx.Response:
        engine, setup, library = self._engine, self._engine.setup, library_of(original)
        try:
            content: bytes | None = original.content
        except library.RequestNotRead:
            limit = setup.config.uploads.max_replay_bytes
            content = await load_upload(library, driver.is_async, original, limit)
        request = read_request(setup, original, library, RequestBody(content))
        try:
            options = in_force(self._options, setup.providers.by_name)
        except ConfigError as error:  # An SDK might pass it off as a connection error.
            raise also(ConfigError, self._sdk_error)(str(error)) from None
        request, route = find_route(setup, request, options.role, engine.issuers)
        connections, primary = self._resilience_connections, route.primary
        sender = HttpSender(engine, setup, driver, connections, self._sdk_error, request, primary)
        call = Call(sender, route, options)
        try:
            ending = await call.seek()
            if isinstance(ending, GiveUp):
                return await deliver_failure(call, sender, ending)
            return deliver_answer(call, sender, ending)
        except BaseException as error:
            call.abandon(error)
            await call.close()
            raise

    def close(self) -> None:
        self._resilience_connections.close()

    async def aclose(self) -> None:
        await self._resilience_connections.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
