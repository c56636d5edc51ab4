"""Classifies an HTTP response, from its parts or from any library's response object."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from resilience.dialects.payloads import objects, parse
from resilience.failures.answers import classify_error, holds_error, is_deliverable
from resilience.failures.evidence import LOOK_LIMIT, Evidence
from resilience.failures.patterns import search
from resilience.failures.reasons import Failure
from resilience.failures.rules import UserRule
from resilience.failures.verdict import judge

_OPENS_WITH_ERROR = r'^[\s\[]{0,16}\{\s{0,16}"error"\s{0,4}:\s{0,4}(?:\{\s{0,16})?"[^"]'


def classify_response(
    status: int,
    headers: Mapping[str, str],
    body: bytes,
    *,
    now: float,
    inference: bool = True,
    rules: Sequence[UserRule] = (),
    sent: bytes = b"",
    parsed: object = None,
) -> Failure | None:
    """A failure for every status from 400 up, and for an inference API's 2xx with an error in it.

    Header names are in lower case. The body is decompressed, and may be cut short. `sent`
    is the request's body, whose words the error may echo. `parsed` is the body's JSON, if the
    caller has that already.
    """
    if status < 400 and not (inference and 200 <= status < 300):
        return None
    text = body[:LOOK_LIMIT].decode("utf-8-sig", "replace")
    if status >= 400:
        evidence = Evidence.of(text, text, headers, sent)
        return judge(evidence, status, now=now, inference=inference, rules=rules)
    for error in _errors_within(text, parse(text) if parsed is None else parsed):
        failure = classify_error(error, headers=headers, now=now, rules=rules, sent=sent)
        return replace(failure, status=status)
    return None


def headers_of(holder: object) -> dict[str, str]:
    items = getattr(getattr(holder, "headers", None), "items", None)
    return {str(name).lower(): str(value) for name, value in items()} if callable(items) else {}


def body_if_read(response: object) -> bytes | None:
    """The body that a response already holds. Asking `content` would make requests read it."""
    for name in ("_content", "_body"):
        if isinstance(body := getattr(response, name, None), bytes):
            return body
    content = getattr(response, "__dict__", {}).get("content")
    return content if isinstance(content, bytes) else None


def status_of(holder: object) -> int | None:
    for name in ("status_code", "status"):
        status = getattr(holder, name, None)
        if isinstance(status, int) and 100 <= status <= 999:
            return int(status)
    return None


def _errors_within(text: str, whole: object) -> Iterator[object]:
    if is_deliverable(whole):
        yield whole
    elif whole is not None:
        yield from filter(holds_error, [whole] if isinstance(whole, dict) else objects(whole))
    elif search(_OPENS_WITH_ERROR, text):
        yield text
    else:
        yield from _error_events(text)


def _error_events(text: str) -> Iterator[object]:
    """The errors among server-sent events or JSON lines."""
    announced = False
    lines = text.replace("\r\n", "\n").split("\n")
    for number, line in enumerate(lines):
        field, _, value = line.partition(":")
        if field == "event" or not line:
            announced = value.strip() == "error"
        elif (field == "error" and value.lstrip().startswith("{")) or (
            field == "data" and announced
        ):
            yield parse(value) or value.strip()
        elif line == "{":  # Gemini ends a broken stream with bare, indented JSON
            yield from _if_error("".join(lines[number:]))
            return
        else:
            yield from _if_error(value if field == "data" else line)


def _if_error(data: str) -> Iterator[object]:
    if "{" in data and isinstance(event := parse(data), dict) and holds_error(event):
        yield event
