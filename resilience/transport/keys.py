"""Finding the client's key, putting ours on a request, and keeping it off what comes back."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

from resilience.clouds.identities import KEY_HEADERS, PRIVATE_HEADERS, access_key_id
from resilience.config.urls import origin_of
from resilience.dialects.endpoints import WIRES
from resilience.dialects.wire import Wire
from resilience.policy.providers import Provider
from resilience.runtime.secrets import REDACTED, spellings
from resilience.transport.request import Request

if TYPE_CHECKING:
    import httpx

_KEY_HEADERS = {name.encode(): name for name in KEY_HEADERS}
_KEY_PARAMETERS = ("key", "api_key", "apikey", "access_token")
_OAUTH1_IDS = r'oauth_(?:consumer_key|token)="[^"]*"'
_SHORTEST_TO_SCRUB = 8  # A shorter key could match part of the body's own syntax.


def own_secrets(request: Request) -> list[str]:
    """The keys that the client put on the request, without their schemes."""
    provider, url, lines = request.provider, request.original.url, request.original.headers.raw
    names = {*_KEY_HEADERS, (provider.settings.auth_header or "").lower().encode()}
    found = [
        value.decode("latin-1").rpartition(" ")[2] for name, value in lines if name.lower() in names
    ]
    if url.query:
        found += [url.params[name] for name in key_parameters(provider) if name in url.params]
    # An ordinary API may call its key anything.
    return found or [value.decode("latin-1") for name, value in lines if _may_hold_key(name)]


def own_identity(request: Request) -> str:
    """Who the client says that it is. A signature is new each time, so its key id stands in."""
    secrets = own_secrets(request)
    if secrets and "=" in secrets[0]:
        signed = request.original.headers.get("authorization", "")
        if key_id := access_key_id(signed) or " ".join(sorted(re.findall(_OAUTH1_IDS, signed))):
            return key_id
    return "\n".join(secrets)


@lru_cache(maxsize=1024)
def _may_hold_key(header: bytes) -> bool:
    return re.search(rb"(?i)(?<!idempotency-)key|token|auth|secret|cookie", header) is not None


def key_parameters(provider: Provider) -> tuple[str, ...]:
    named = provider.settings.auth_query
    return (named, *_KEY_PARAMETERS) if named else _KEY_PARAMETERS


def place_key(request: httpx.Request, secret: str, provider: Provider, wire: Wire | None) -> None:
    """Replace the client's key, in the place where the client put it."""
    settings, headers, url = provider.settings, request.headers, request.url
    present = {
        _KEY_HEADERS[lower]: value
        for name, value in headers.raw
        if (lower := name.lower()) in _KEY_HEADERS
    }
    is_google = wire is WIRES["gemini"] or "gemini" in provider.apis
    parameter = settings.auth_query
    if is_google and not (parameter or settings.auth_header) and "key" in url.params:
        parameter = "key"
    if parameter:
        header = None
        request.url = url.copy_set_param(parameter, secret)
    else:
        header = settings.auth_header or next(iter(present), None) or _usual_header(provider, wire)
        header = header.lower()
        scheme = settings.auth_scheme
        if scheme is None and header == "authorization":
            # A login's scheme, or a signature's with its many fields, does not suit a key.
            words = present.get(header, b"").decode("latin-1").split()
            scheme = words[0] if len(words) == 2 and words[0].lower() != "basic" else "Bearer"
        headers[header] = f"{scheme} {secret.removeprefix(f'{scheme} ')}" if scheme else secret
    # An ordinary API may want a second credential beside the pooled one.
    if wire or not (settings.auth_header or settings.auth_query):
        for name in present.keys() - {header}:
            del headers[name]


def _usual_header(provider: Provider, wire: Wire | None) -> str:
    wire = wire or next((WIRES[api] for api in WIRES if api in provider.apis), None)
    return wire.key_header if wire else "authorization"


def scrubbed(content: bytes, secrets: Iterable[str]) -> bytes:
    """Some providers quote the key in an error, which SDKs then put in their exception."""
    for secret in spellings(secrets):
        if len(secret) >= _SHORTEST_TO_SCRUB:
            content = content.replace(secret.encode("utf-8", "replace"), REDACTED.encode())
    return content


def guard_redirect(
    request: httpx.Request, sent: httpx.Request, response: httpx.Response, provider: Provider
) -> None:
    """The client follows a redirect from `request`, knowing nothing of what was `sent`."""
    try:
        destination = sent.url.join(response.headers["location"])
        origin = origin_of(str(destination))
    except Exception:  # The client reports a bad Location in its own way.
        return
    url = request.url
    if sent.url != url:
        for name, value in sent.url.params.multi_items():  # A server may echo what we added.
            if value not in url.params.get_list(name) and value == destination.params.get(name):
                destination = destination.copy_remove_param(name)
        response.headers["location"] = str(destination)
    upgrade = url.scheme == "http" and not url.port and origin == f"https://{url.host}:443"
    if origin != origin_of(str(url)) and not upgrade:
        # The client would drop Authorization, but forward other keys, and what a mirror was spared.
        withheld = {*request.headers} - {*sent.headers, "content-length", "transfer-encoding"}
        for name in (*PRIVATE_HEADERS, provider.settings.auth_header or "", *withheld):
            request.headers.pop(name, None)
