"""Making the responses that go back to the client."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Any, Protocol

from resilience.dialects.openai_chat.wire import error_body
from resilience.dialects.payloads import Json, serialise
from resilience.dialects.wire import Wire
from resilience.failures.reasons import FailoverReason as Reason
from resilience.failures.reasons import Failure
from resilience.runtime.drivers import finish
from resilience.runtime.recent import cached
from resilience.transport.libraries import Library

if TYPE_CHECKING:
    import httpx

_USUAL_STATUS = {
    Reason.RATE_LIMIT: 429,
    Reason.USAGE_LIMIT: 429,
    Reason.LONG_CONTEXT_TIER: 429,
    Reason.BILLING: 402,
    Reason.AUTH: 401,
    Reason.MODEL_NOT_FOUND: 404,
    Reason.OVERLOADED: 503,
    Reason.CONNECTION: 503,
    Reason.SERVER_ERROR: 500,
    Reason.TIMEOUT: 504,
    Reason.PAYLOAD_TOO_LARGE: 413,
    Reason.CONTEXT_OVERFLOW: 400,
    Reason.CONTENT_POLICY: 400,
    Reason.BAD_REQUEST: 400,
}


class Source(Protocol):
    """A body that is made as it is read."""

    async def read(self) -> bytes | None: ...

    async def close(self) -> None: ...


class _SourceStream:
    def __init__(self, source: Source) -> None:
        self._source = source

    def __iter__(self) -> Iterator[bytes]:
        read = self._source.read
        while (chunk := finish(read())) is not None:
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        read = self._source.read
        while (chunk := await read()) is not None:
            yield chunk

    def close(self) -> None:
        finish(self._source.close())

    async def aclose(self) -> None:
        await self._source.close()


@cached
def _stream_class(library: Library, is_async: bool) -> type[Any]:
    base = library.AsyncByteStream if is_async else library.SyncByteStream
    return type(base.__name__, (_SourceStream, base), {})


def byte_stream(library: Library, is_async: bool, source: Source) -> httpx.SyncByteStream:
    stream: httpx.SyncByteStream = _stream_class(library, is_async)(source)
    return stream


@dataclass(slots=True)
class Head:
    """A response without its body."""

    status: int
    headers: Mapping[str, str]
    extensions: Mapping[str, Any]
    changed: bool  # The body is no longer the bytes that the headers describe.

    def streaming(
        self, library: Library, stream: httpx.SyncByteStream, length: int | None = None
    ) -> httpx.Response:
        response = library.Response(
            self.status, headers=self.headers, stream=stream, extensions=self.extensions
        )
        if self.changed:
            response.headers.pop("content-encoding", None)
            if response.headers.pop("content-length", None) and length is not None:
                response.headers["content-length"] = str(length)
        return response

    def whole(self, library: Library, content: bytes) -> httpx.Response:
        return self.streaming(library, library.ByteStream(content), len(content))


def error_status(failure: Failure) -> int:
    if failure.status and 400 <= failure.status < 600:
        return failure.status
    return _USUAL_STATUS.get(failure.reason, 502)


def error_in(wire: Wire | None, failure: Failure, message: str) -> Json:
    return (wire.error_body if wire else error_body)(error_status(failure), message)


def local_error(
    library: Library, wire: Wire | None, failure: Failure, message: str
) -> httpx.Response:
    """An error response that no provider sent, shaped as the caller's would be."""
    content = serialise(error_in(wire, failure, message))
    headers = {"content-type": "application/json", "content-length": str(len(content))}
    if failure.retry_after is not None:
        headers["retry-after"] = str(max(ceil(failure.retry_after - 0.001), 1))
    return Head(error_status(failure), headers, {}, changed=False).whole(library, content)
