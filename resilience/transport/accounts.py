"""Headers that name the client's account stay with the keys of that account."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from resilience.failures.reasons import Failure
from resilience.policy.keys import Key
from resilience.runtime.recent import Recent
from resilience.transport.keys import own_secrets
from resilience.transport.request import Request

if TYPE_CHECKING:
    import httpx

_NAMES = frozenset(
    {b"openai-organization", b"openai-project", b"anthropic-workspace-id", b"x-goog-user-project"}
)
_MISMATCH = r"(?i)organi[sz]ation|project|workspace"


def _account_headers(request: Request) -> tuple[tuple[bytes, bytes], ...]:
    return tuple([line for line in request.original.headers.raw if line[0].lower() in _NAMES])


def remove_foreign_headers(
    foreign: Recent[object, bool], request: Request, key: Key, sent: httpx.Request
) -> None:
    """They belong to the client's own key. If that is not a pooled one, a refusal has to tell."""
    lines, provider = _account_headers(request), request.provider
    if not lines:
        return
    own = own_secrets(request)
    owner = next((pooled for pooled in provider.keys if pooled.secret in own), None)
    if (owner and owner.account != key.account) or (key.id, lines) in foreign:
        configured = {name.lower() for name in provider.headers}
        for name in {name.decode().lower() for name, _ in lines} - configured:
            sent.headers.pop(name, None)


def learn(foreign: Recent[object, bool], request: Request, key: Key, failure: Failure) -> bool:
    """Whether a refusal newly shows that the key is of another account than the headers."""
    lines = _account_headers(request)
    is_mismatch = failure.status in (401, 403) and re.search(_MISMATCH, failure.detail)
    is_other_key = key.secret and key.secret not in own_secrets(request)
    if not (lines and is_mismatch and is_other_key) or (key.id, lines) in foreign:
        return False
    return foreign.put((key.id, lines), True)
