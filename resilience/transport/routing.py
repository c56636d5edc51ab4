"""From an HTTP request to its route: its kind, its provider and model, and the keys it may use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from resilience.calls.engine import Setup
from resilience.config.clouds import is_installed
from resilience.config.urls import origin_of
from resilience.dialects.bodies import RequestBody, has_prompt
from resilience.dialects.endpoints import Endpoint, Kind, names_owned_things, recognise_post
from resilience.policy.history import SMALLEST_CACHED
from resilience.policy.keys import Key, own_key
from resilience.policy.providers import Provider, Providers
from resilience.policy.routes import Route
from resilience.policy.targets import Target
from resilience.runtime.recent import cached
from resilience.transport.keys import own_identity
from resilience.transport.libraries import Library
from resilience.transport.request import Request

if TYPE_CHECKING:
    import httpx

    from resilience.clouds.cloud import Cloud
    from resilience.clouds.framing import Framing


class _Address(NamedTuple):
    """What a method and a URL say about a request."""

    provider: Provider
    path: str
    endpoint: Endpoint
    cloud: Cloud | None = None
    framing: Framing | None = None


def read_request(
    setup: Setup, original: httpx.Request, library: Library, body: RequestBody
) -> Request:
    url = original.url
    raw_path = url.raw_path.partition(b"?")[0]  # A query may hold a key, so it is not cached.
    provider, path, endpoint, cloud, framing = _address(
        setup.providers, original.method == "POST", url.scheme, url.netloc, raw_path
    )
    model = endpoint.model or (body.model() if endpoint.repeatable else None)
    if endpoint.needs_model and (model is None or (endpoint.wire and not has_prompt(body))):
        endpoint, model = _other_endpoint(provider, path), None
    is_stream = bool(model or endpoint.wire) and _asks_for_stream(endpoint, path, body)
    return Request(
        original, library, body, provider, endpoint, path, model, is_stream, cloud, framing
    )


def _asks_for_stream(endpoint: Endpoint, path: str, body: RequestBody) -> bool:
    if ":stream" in endpoint.tail or path.endswith("-stream"):
        return True
    asked = body.field("stream")
    return bool(endpoint.wire and endpoint.wire.ndjson) if asked is None else asked is True


@cached
def _address(
    providers: Providers, is_post: bool, scheme: str, netloc: bytes, raw_path: bytes
) -> _Address:
    origin, path = origin_of(f"{scheme}://{netloc.decode()}"), raw_path.decode()
    endpoint = recognise_post(path) if is_post else None
    api = endpoint.family.api if endpoint and endpoint.family else None
    provider = providers.match(origin, path, api)
    if endpoint is None or "http" in provider.apis:
        return _Address(provider, path, _other_endpoint(provider, path))
    if in_cloud := _in_cloud(provider, origin, path):
        return in_cloud
    above = path.removeprefix(provider.path).removesuffix(endpoint.tail)
    if endpoint.kind is not Kind.ACCOUNT_BOUND and names_owned_things(above):
        endpoint = _other_endpoint(provider, path)  # Such as /threads/ID/messages.
    elif provider.apis or provider.cloud:  # An LLM provider has no paths that only look like these.
        endpoint = endpoint._replace(needs_model=False)
    return _Address(provider, path, endpoint)


def _other_endpoint(provider: Provider, path: str) -> Endpoint:
    """For a request to none of the endpoints that we know."""
    is_owned = provider.apis or provider.cloud or (provider.keys and names_owned_things(path))
    return Endpoint(Kind.ACCOUNT_BOUND if is_owned and "http" not in provider.apis else Kind.PLAIN)


def _in_cloud(provider: Provider, origin: str, path: str) -> _Address | None:
    """A cloud's own URL stands for an ordinary endpoint."""
    from resilience.clouds.lookup import cloud_at

    cloud = provider.cloud or cloud_at(origin + path)
    theirs = cloud.endpoint(origin + path) if cloud else None
    ordinary = recognise_post(theirs.path) if theirs else None
    if not (theirs and ordinary) or (theirs.framing and not is_installed("botocore")):
        return None
    endpoint = ordinary._replace(model=theirs.model, needs_model=False)
    return _Address(provider, path, endpoint, cloud, theirs.framing)


def find_route(
    setup: Setup, request: Request, role: str | None, issuers: Mapping[str, tuple[Target, Key]]
) -> tuple[Request, Route]:
    """The request comes back with what the issuers of its ids say about it."""
    provider, endpoint = request.provider, request.endpoint
    own = None if provider.keys else own_key(own_identity(request))
    route = setup.router.route(provider, request.model, request.path, endpoint.kind, own, role)
    if endpoint.wire and setup.config.routing.affinity:
        route.affinity = endpoint.wire.api
    # With one candidate and no issuer on record, a binding only matters to a fallback.
    if len(route.first.candidates) == 1 and not issuers:
        return request, route
    binding = request.binding
    if binding is None and endpoint.kind is not Kind.ACCOUNT_BOUND:
        return request, route
    ids = [*(binding.ids if binding else ()), *request.path.split("/")]
    known, primary = [*filter(None, map(issuers.get, ids))], route.primary
    issuer, key = known[0] if known else (primary, primary.keys[0])
    site = issuer.provider.site
    if binding and binding.only_reasoning and setup.config.repair.history:
        # Any other key or target can answer too, once the reasoning is left out.
        if known or not route.affinity or len(request.body.raw) < SMALLEST_CACHED:
            route.kept_keys = {site: key.id}
        sealed_by = frozenset((target.provider.site, key.account) for target, key in known)
        return request._replace(sealed_by=sealed_by), route
    is_elsewhere = site != provider.site and (binding or request.stored_response)
    to_issuer = setup.router.to_issuer(route, issuer, key) if is_elsewhere else None
    return request, to_issuer or setup.router.pinned(route, key, endpoint.kind)
