"""What the caller asked. It never changes."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from resilience.dialects.bodies import Binding, RequestBody, binding_of
from resilience.dialects.endpoints import Endpoint, Kind
from resilience.policy.providers import Provider
from resilience.transport.libraries import Library

if TYPE_CHECKING:
    import httpx

    from resilience.clouds.cloud import Cloud
    from resilience.clouds.framing import Framing


class Request(NamedTuple):
    original: httpx.Request
    library: Library
    body: RequestBody
    provider: Provider
    endpoint: Endpoint
    path: str
    model: str | None
    is_stream: bool  # The caller will read the answer as a stream.
    cloud: Cloud | None = None  # The cloud whose own form the request has.
    framing: Framing | None = None  # The form in which the caller expects a 2xx body.
    # If it holds sealed reasoning, the sites and accounts that are known to have issued that.
    sealed_by: frozenset[tuple[str, str]] | None = None

    @property
    def is_json_array(self) -> bool:
        """Without alt=sse, Gemini streams one long JSON array."""
        return ":streamG" in self.endpoint.tail and b"alt=sse" not in self.original.url.query

    @property
    def is_signed(self) -> bool:
        return str(self.original.headers.get("authorization")).startswith("AWS4-")

    @property
    def is_read_whole(self) -> bool:
        """Whether an SDK that marks its requests will read all of the body before it returns."""
        headers = self.original.headers
        return "x-stainless-lang" in headers and headers.get("x-stainless-raw-response") != "stream"

    @property
    def stored_response(self) -> str:
        """If it reads, cancels or deletes a stored response, the path from that one's id on."""
        is_owned = self.endpoint.kind is Kind.ACCOUNT_BOUND and not self.endpoint.family
        return self.path.partition("/responses/")[2] if is_owned else ""

    @property
    def binding(self) -> Binding | None:
        """What ties the request to one account."""
        return self.endpoint.family and binding_of(self.body, self.endpoint.family)
