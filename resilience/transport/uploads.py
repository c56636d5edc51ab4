"""Making a request's body replayable."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from resilience.transport.libraries import Library

if TYPE_CHECKING:
    import httpx


async def load_upload(
    library: Library, is_async: bool, request: httpx.Request, limit: int
) -> bytes | None:
    """The request's whole body, or None for one too large to send twice.

    The request is changed in place, as by `request.read()`, since the client too may send it again.
    """
    if isinstance(request.stream, library.ByteStream):  # It is so after a redirect.
        return request.read()
    declared = request.headers.get("content-length", "")
    if declared.isdigit() and int(declared) > limit:
        return None
    stream: Any = request.stream
    rest, start, size = aiter(stream) if is_async else iter(stream), list[bytes](), 0
    while size <= limit:
        chunk = await anext(rest, None) if is_async else next(rest, None)
        if chunk is None:
            request.stream = library.ByteStream(b"".join(start))
            if request.headers.pop("transfer-encoding", None):
                request.headers["content-length"] = str(size)
            return request.read()
        start.append(bytes(chunk))  # An iterator may reuse its buffer.
        size += len(chunk)
    # httpx refuses to read a generator twice, so a redirect or an auth flow gets no short body.
    whole = _async_chain(start, rest) if is_async else _chain(start, rest)
    request.stream = library.Request(request.method, request.url, content=whole).stream
    return None


def _chain(start: list[bytes], rest: Iterator[bytes]) -> Iterator[bytes]:
    yield from start
    yield from rest


async def _async_chain(start: list[bytes], rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    for chunk in start:
        yield chunk
    async for chunk in rest:
        yield chunk
