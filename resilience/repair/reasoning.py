"""Reasoning state in the history that is missing, refused, foreign or sealed by another key.

Providers sign or encrypt a model's reasoning and check it when it comes back. State that a target
can't verify is removed. That is about one conversation, so it is no lesson. State that a target
misses gets a placeholder where one is accepted, and otherwise reasoning is off for this request.
"""

from collections.abc import Callable

from resilience.dialects.payloads import Json, dig, objects, without
from resilience.dialects.translation.ids import PLACEHOLDER_SIGNATURE
from resilience.failures.patterns import any_of, search
from resilience.fitting.gemini import with_signature
from resilience.repair.complaints import Complaint
from resilience.repair.draft import Draft, Fix, on_body
from resilience.repair.paths import EACH, GONE, put, remove, update_objects
from resilience.repair.settings import without_id
from resilience.repair.thinking import without_thinking

_PLACEHOLDER_REASONING = "."  # Moonshot takes an empty string for a missing one
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_CHAT_STATE = ("reasoning_details", "thinking_blocks", "reasoning_opaque")
_GEMINI_SIGNATURES = ("thoughtSignature", "thought_signature")
_CHAT_SIGNATURE = ("extra_content", "google", "thought_signature")

_MISSING = r"missing|required|must be (?:passed|provided|included|sent)|lacks?\b|缺"
_THOUGHT_SIGNATURE = r"thought[ _]?signature"
_NO_THINKING_BLOCK = r"expected \W?thinking\W? or|must start with a thinking block"
_BAD_THINKING_BLOCK = any_of(
    r"signature.{0,40}thinking|thinking.{0,40}signature|invalid \W?signature",
    r"redacted_thinking|thinking\W? block",
    r"(?:cannot contain|cannot be|variant|tag|type:?) \W?thinking",
    r"content\W{1,2}\d{1,4}\W{1,2}thinking",
)
_SEALED = r"encrypted[ _](?:content|reasoning)|decrypt"
_BAD_ITEM = any_of(
    _SEALED,
    r"reasoning\W? item|type \W?reasoning",
    r"item (?:with id )?\S{1,200} (?:was )?not found|duplicate item|input\W\d{1,5}\W{1,2}id\b",
    r"different azure openai resource",
)


def reasoning_fixes(complaint: Complaint, draft: Draft) -> list[Fix]:
    if complaint.says(_THOUGHT_SIGNATURE) and not complaint.says("unknown name|extra input"):
        if complaint.says(_MISSING):
            return [_fix("thought_signature", "placeholder added", _signed, lasting=True)]
        return [_fix("thought_signature", "replaced", lambda body: _signed(_unsigned(body)))]
    if complaint.says(r"reasoning_(?:content|text)|passed back") and complaint.says(_MISSING):
        return [_missing_reasoning(draft)]
    if draft.api == "openai-responses":
        fix = _fix("input", "reasoning and item ids removed", _portable)
        return [fix] if _is_about_an_item(complaint, draft.body) else []
    if complaint.says(_NO_THINKING_BLOCK):
        return [_fix("thinking", "turned off", lambda body: without_thinking(_unthought(body)))]
    if complaint.says(any_of(_BAD_THINKING_BLOCK, _SEALED)):  # gateways pass both on
        return [_bad_thinking_block(complaint, draft.body)]
    return []


def _fix(field: str, action: str, edit: Callable[[Json], Json], *, lasting: bool = False) -> Fix:
    return Fix(field, action, on_body(edit), history=True, lasting=lasting)


def _missing_reasoning(draft: Draft) -> Fix:
    if draft.api == "anthropic-messages":
        off = {"thinking": {"type": "disabled"}}
        return _fix("thinking", "turned off", lambda body: without_thinking(body) | off)
    if draft.api == "openai-responses":
        return _fix("reasoning", "turned off", lambda b: put(b, ("reasoning", "effort"), "none"))

    def fill(message: Json) -> Json:
        if message.get("role") != "assistant" or message.get("reasoning_content"):
            return message
        own = message.get("reasoning")
        text = own if own and isinstance(own, str) else _PLACEHOLDER_REASONING
        return {**message, "reasoning_content": text}

    return _fix(
        "messages.*.reasoning_content",
        "placeholder added",
        lambda body: update_objects(body, ("messages",), fill),
        lasting=True,
    )


def _bad_thinking_block(complaint: Complaint, body: Json) -> Fix:
    """A tool loop keeps its own thinking, and so goes on reasoning, if the fault lies before it."""
    named = search(r"messages\W(\d{1,6})\b", complaint.text)
    messages = objects(body.get("messages"))
    start = _start_of_turn(messages)
    if named and int(named[1]) < start and _unthought(body, start) != body:
        return _fix("thinking blocks", "removed from earlier turns", lambda b: _unthought(b, start))
    in_tool_loop = any(message.get("role") == "assistant" for message in messages[start:])
    if in_tool_loop and dig(body, "thinking", "type") == "enabled" and _unthought(body) != body:
        action = "removed, and thinking turned off"  # a budget needs the blocks of its own loop
        return _fix("thinking blocks", action, lambda b: without_thinking(_unthought(b)))
    return _fix("thinking blocks", "removed", _unthought)


def _start_of_turn(messages: list[Json]) -> int:
    """The position of the last message from the user that is not a tool's result."""
    starts = (
        position
        for position, message in enumerate(messages)
        if message.get("role") == "user"
        and all(block.get("type") != "tool_result" for block in objects(message.get("content")))
    )
    return max(starts, default=0)


def _unthought(body: Json, end: int | None = None) -> Json:
    """The body without the thinking of its messages, up to the one at `end`."""

    def strip(message: Json) -> object:
        kept = update_objects(
            without(message, *_CHAT_STATE),
            ("content",),
            lambda block: GONE if block.get("type") in _THINKING_BLOCKS else block,
        )
        if kept.get("content") != [] or kept == message:
            return kept
        return {**kept, "content": None} if kept.get("tool_calls") else GONE

    messages = body.get("messages")
    if not isinstance(messages, list):
        return body
    head = update_objects({"messages": messages[:end]}, ("messages",), strip)["messages"]
    return {**body, "messages": head + messages[len(messages[:end]) :]}


def _is_about_an_item(complaint: Complaint, body: Json) -> bool:
    if named := search(r"item (?:with id )?['\"]([\w-]{1,200})['\"]", complaint.text):
        return any(str(i.get("id")).lower() == named[1] for i in objects(body.get("input")))
    place = search(r"input\W(\d{1,5})\b", f"{complaint.about} {complaint.text}")
    if place and dig(body, "input", int(place[1]), "type") == "reasoning":
        return not complaint.says(r"\.status\b")  # which can go alone
    is_about_include = complaint.says("not supported") and "include" in body
    return complaint.says(any_of(_BAD_ITEM, _BAD_THINKING_BLOCK)) and not is_about_include


def _portable(body: Json) -> Json:
    """An id ties a call to its reasoning item, so the two go together."""

    def strip(item: Json) -> object:
        is_reference = item.get("type") == "item_reference"
        if item.get("type") == "reasoning" or (is_reference and str(item.get("id"))[:3] == "rs_"):
            return GONE
        return without_id(item)

    return update_objects(body, ("input",), strip)


def _signed(body: Json) -> Json:
    """Gemini checks the first call of each step, and accepts a documented placeholder."""

    def sign_message(message: Json) -> Json:
        calls = objects(message.get("tool_calls"))
        if not calls or dig(calls[0], *_CHAT_SIGNATURE):
            return message
        signed = put(calls[0], _CHAT_SIGNATURE, PLACEHOLDER_SIGNATURE)
        return {**message, "tool_calls": [signed, *calls[1:]]}

    body = update_objects(body, ("contents",), with_signature)
    return update_objects(body, ("messages",), sign_message)


def _unsigned(body: Json) -> Json:
    parts = ("contents", EACH, "parts", EACH)
    body = remove(body, *((*parts, name) for name in _GEMINI_SIGNATURES))
    body = remove(body, ("messages", EACH, "tool_calls", EACH, *_CHAT_SIGNATURE))
    return _portable(_unthought(body))
