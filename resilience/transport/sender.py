"""One HTTP request as the loop's sender: make each target's request, send it, and judge it."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from resilience.calls.attempt import Attempt
from resilience.calls.credentials import fetch_key
from resilience.calls.engine import Engine, Setup
from resilience.calls.sender import Sender
from resilience.dialects.bodies import issued_ids
from resilience.errors import IncompleteStream, ResilienceError, TimeLimitExceeded
from resilience.failures.reasons import Failure
from resilience.policy.blame import was_refused
from resilience.policy.keys import Key
from resilience.policy.leases import Lease
from resilience.policy.targets import Target
from resilience.repair.draft import Change
from resilience.runtime.drivers import Driver, run_callback
from resilience.runtime.secrets import redact
from resilience.transport import accounts, exchange
from resilience.transport.connections import Connections
from resilience.transport.incoming import Incoming
from resilience.transport.keys import guard_redirect, own_secrets
from resilience.transport.libraries import also
from resilience.transport.outgoing import build, sign
from resilience.transport.preparation import TOO_LARGE_TO_KEEP, Preparation
from resilience.transport.request import Request

if TYPE_CHECKING:
    import httpx


_SAFE = ("GET", "HEAD", "OPTIONS", "QUERY")
_IDEMPOTENT = (*_SAFE, "PUT", "DELETE", "TRACE")


class HttpSender(Sender[Incoming]):
    signs = True

    def __init__(
        self,
        engine: Engine,
        setup: Setup,
        driver: Driver,
        connections: Connections,
        sdk_error: type[Exception] | None,
        request: Request,
        primary: Target,
    ) -> None:
        self.engine, self.setup, self.driver = engine, setup, driver
        self.request, self.body, self.kind = request, request.body, request.endpoint.kind
        self.url = request.original.url
        self.is_stream = request.is_stream and request.endpoint.wire is not None
        self.preparation = Preparation(engine, setup, request, primary)
        self._connections, self._sdk_error = connections, sdk_error

    def prepare(self, target: Target) -> str | None:
        return self.preparation.make(target, self.body)

    async def send(self, attempt: Attempt[Incoming]) -> None:
        request, lease, engine, target = self.request, attempt.lease, self.engine, attempt.target
        outgoing = self.preparation.for_attempt(target, key := lease.key, self.body)
        attempt.record.dropped, attempt.record.repairs = outgoing.dropped, outgoing.repairs
        sent = build(request, outgoing, target)
        if key.secret and target.provider is request.provider:
            accounts.remove_foreign_headers(engine.foreign_keys, request, key, sent)
        if outgoing.url and key.own and request.is_signed:
            key = await self._key_to_sign_again(attempt)
        sign(request, sent, outgoing.wire, target, key)
        response = await self._exchange(attempt, sent)
        now, epoch, config = engine.clock.monotonic(), engine.clock.time(), self.setup.config
        reply = Incoming(request, outgoing, attempt, response, self.driver, config.streams, epoch)
        attempt.result, attempt.close_response = reply, reply.body.close
        attempt.status, attempt.record.headers = response.status_code, reply.headers
        if not (accepted := response.status_code < 400):
            lease.limited_resource = response.headers.get("x-ratelimit-resource", "")
        limits = reply.headers if config.pacing.enabled else {}
        engine.scheduler.record_response(lease, limits, accepted, now, epoch)
        attempt.failure = await reply.judge(attempt)
        if not (attempt.failure or outgoing.translation) and self._issues_ids(target):
            if reply.stream:
                reply.stream.on_data = partial(self._note_issuer, lease)
            self._note_issuer(lease, reply.content)

    async def _key_to_sign_again(self, attempt: Attempt[Incoming]) -> Key:
        """The client's signature holds for its own URL and body alone."""
        cloud, driver = attempt.target.provider.cloud, self.driver
        assert cloud is not None
        declared = attempt.lease.key._replace(source=cloud.source)
        return await fetch_key(declared, self, lambda f: run_callback(driver, f, attempt.token))

    async def _exchange(self, attempt: Attempt[Incoming], sent: httpx.Request) -> httpx.Response:
        driver, provider = self.driver, attempt.target.provider
        transport = self._connections.transport_for(sent, driver.is_async)
        if span := attempt.span:
            span.sending(sent.method, redact(str(sent.url).partition("?")[0], self.secrets()))
            with span.current():
                response = await exchange.send(driver, transport, sent, attempt.token)
        else:
            response = await exchange.send(driver, transport, sent, attempt.token)
        if 300 <= response.status_code < 400 and "location" in response.headers:
            guard_redirect(self.request.original, sent, response, provider)
        if provider is not self.request.provider:  # The client would file them under the primary.
            response.headers.pop("set-cookie", None)
        return response

    def _issues_ids(self, target: Target) -> bool:
        """Whether it matters which key an id in the answer came from."""
        endpoint, provider = self.request.endpoint, target.provider
        api = endpoint.family and endpoint.family.api
        if api == "anthropic-messages":
            has_ids = self.body.mentions("code_execution")  # Only its containers have ids.
        else:
            has_ids = api == "openai-responses" or endpoint.tail == "/interactions"
        return has_ids and (
            len(provider.keys) > 1
            or target.member is not None
            or provider is not self.request.provider
        )

    def _note_issuer(self, lease: Lease, answer: bytes) -> None:
        if ids := issued_ids(answer):
            self.engine.learn_issuer(ids, (lease.target, lease.candidate.key))

    def mend(self, attempt: Attempt[Incoming], failure: Failure) -> bool:
        request, reply = self.request, attempt.result
        if reply is None or attempt.is_answering:
            return False
        is_home = attempt.target.provider is request.provider
        if is_home and accounts.learn(
            self.engine.foreign_keys, request, attempt.lease.key, failure
        ):
            return True
        return self.preparation.mend(attempt.target, self.body, reply.outgoing, failure)

    def confirm(self, attempt: Attempt[Incoming]) -> list[Change]:
        assert attempt.result is not None
        return self.preparation.confirm(attempt.target, attempt.result.outgoing)

    def _is_repeatable(self, methods: tuple[str, ...]) -> bool:
        request = self.request
        if not request.endpoint.repeatable:
            return request.original.method in methods
        return not ((binding := request.binding) and binding.appends)

    def is_safe_to_hedge(self) -> bool:
        is_resuming = self.preparation.seam or self.preparation.range
        return self.body.is_whole and not is_resuming and self._is_repeatable(_SAFE)

    def why_not_again(self, attempt: Attempt[Incoming], failure: Failure) -> str | None:
        if not self.body.is_whole:
            return TOO_LARGE_TO_KEEP
        original = self.request.original
        settings, had_output = attempt.target.provider.settings, attempt.lease.latency is not None
        opted_in = settings.resend_unsafe or "idempotency-key" in original.headers
        if (
            opted_in
            or self._is_repeatable(_IDEMPOTENT)
            or (was_refused(failure) and not had_output)
        ):
            return None
        return f"the {original.method} may have been processed, so it is not sent again"

    def secrets(self) -> tuple[str, ...]:
        return (*self.setup.providers.secrets, *own_secrets(self.request))

    def error(self, kind: type[ResilienceError], message: str) -> Exception:
        library = self.request.library
        theirs = {TimeLimitExceeded: library.ReadTimeout, IncompleteStream: library.ReadError}
        return also(kind, theirs.get(kind, self._sdk_error))(message)
