"""What the client gets once the loop has ended."""

from __future__ import annotations

from typing import TYPE_CHECKING

from resilience.calls.attempt import Attempt
from resilience.calls.call import Call
from resilience.dialects.payloads import dig, parse
from resilience.failures.evidence import LOOK_LIMIT
from resilience.policy.decision import GiveUp
from resilience.transport.incoming import Incoming
from resilience.transport.keys import scrubbed
from resilience.transport.responses import error_status, local_error
from resilience.transport.sender import HttpSender
from resilience.transport.streams.relay import relayed

if TYPE_CHECKING:
    import httpx

# No real error comes near these. They bound a body that never ends, or that expands without limit.
_LARGEST_ERROR, _SLOWEST_ERROR = 32 * 1024 * 1024, 5.0
_CUT_NOTE = b"\n[The rest of this error was cut: it is over 32 MiB, or took over 5 s to read.]"


def deliver_answer(
    call: Call[Incoming], sender: HttpSender, attempt: Attempt[Incoming]
) -> httpx.Response:
    reply = attempt.result
    assert reply is not None
    if not reply.has_more:
        call.succeed(attempt, reply.progress)
        return reply.head.whole(sender.request.library, reply.content)
    if reply.stream and reply.stream.is_over_limit:
        call.report.note("the stream is past streams.max_held_bytes, so it goes on live")
    call.begin_answer(attempt)
    return relayed(call, sender, attempt, reply)


async def deliver_failure(call: Call[Incoming], sender: HttpSender, step: GiveUp) -> httpx.Response:
    """The primary's last response or exception, or a refusal if it was never tried."""
    failure, shown = call.give_up(step)
    reply, request = shown.result if shown else None, sender.request
    library, family = request.library, request.endpoint.family
    if shown and reply and shown.is_deliverable and not reply.stream:
        await call.close()
        return reply.head.whole(library, reply.content)
    if shown and reply and reply.stream and not reply.stream.events.has_output:
        response = relayed(call, sender, shown, reply)
    elif shown and shown.error:
        raise shown.error
    elif not (shown and reply):
        message = f"{failure.reason}: not sent to {call.primary.name}, as {step.why}"
        response = local_error(library, family, failure, message)
    elif reply.outgoing.wire is not request.endpoint.wire or reply.stream:
        # The caller can't read another format, and output that was held back is half an answer.
        message = str(dig(parse(failure.detail), "error", "message") or failure.detail)
        response = local_error(library, family, failure, message)
    else:
        if reply.has_more and shown.close_response:
            await reply.read_error(_LARGEST_ERROR, _SLOWEST_ERROR)
            if reply.has_more:
                reply.content = reply.content[:LOOK_LIMIT] + _CUT_NOTE
        head, reply.head.changed = reply.head, request.original.method != "HEAD"
        if head.status < 400:  # The SDK would hand the error over as if it were an answer.
            head.status, head.extensions = error_status(failure), {}
        response = head.whole(library, scrubbed(reply.content, call.report.secrets()))
    await call.close()
    response.headers["x-should-retry"] = "false"
    return response
