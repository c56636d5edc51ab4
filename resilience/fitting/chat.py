"""Applies a target's rules to a Chat Completions body."""

from resilience.dialects.openai_chat import request as chat
from resilience.dialects.openai_chat.reply import signed
from resilience.dialects.payloads import Json, dig, objects, without
from resilience.dialects.translation.arguments import to_text
from resilience.dialects.translation.delivery import PLACEHOLDER_REASONING
from resilience.dialects.translation.errors import CannotCarry
from resilience.fitting.draft import CallRenamer, Draft
from resilience.fitting.edits import edited, group
from resilience.fitting.rules import Effort

LIMITS = ("max_completion_tokens", "max_tokens")
_OPTIONAL = chat.HINTS | {"seed", "top_k", "presence_penalty", "frequency_penalty"}
_FEATURES = ("web_search_options", "audio", "moderation")
# What an SDK's own message brings along when it is appended to the history.
_MESSAGE_EXTRAS = (*chat.MESSAGE_HINTS, "refusal", "audio", "parsed", "prefix", "function_call")


def apply(draft: Draft) -> None:
    body, rules = draft.body, draft.rules
    choice = body.get("tool_choice")
    forced = choice == "required" or dig(choice, "type") == "function"
    conflicts = forced and rules["forced_tools"] == "without reasoning"
    limit = body.get(LIMITS[0]) or body.get(LIMITS[1])
    effort = draft.choose_effort(limit, must_be_off=conflicts)
    _write_effort(draft, effort)
    draft.fit_sampling(effort)
    _fit_limit(draft)
    _fit_stops(draft)
    if draft.changes_provider:
        _fit_fields(draft)
    draft.body = edited(body, "messages", lambda message: _fit_message(message, draft))
    _fit_history(draft)
    if (forced and rules["forced_tools"] == "never") or (conflicts and draft.reasons_at(effort)):
        draft.body["tool_choice"] = "auto"
        _instruct(draft, draft.ask_for_call(dig(choice, "function", "name")))
    if dig(body, "response_format", "type") == "json_schema" and not rules["output_schemas"]:
        _describe_schema(draft)


def _write_effort(draft: Draft, effort: Effort | None) -> None:
    body, rules, asked = draft.body, draft.rules, draft.reasoning
    field = rules["chat_reasoning"]
    is_vendors = asked and asked.field != "reasoning_effort" and not asked.is_set_by_entry
    if draft.keeps_reasoning_fields(effort) and not (is_vendors and draft.changes_provider):
        return
    # Between two accounts of one provider, its own further settings stay.
    own = {} if draft.changes_provider else group(body.get(field))
    for name in chat.REASONING_FIELDS:
        body.pop(name, None)
    if asked and effort == "none" and rules["efforts"] is None:
        draft.note(asked.field)  # an unknown model may not reason at all, and then rejects "none"
        return
    if effort is None:
        return
    if field == "reasoning":
        body[field] = own if own and asked and effort == asked.effort else {"effort": effort}
    elif field == "thinking" and effort == "none":
        body[field] = {"type": "disabled"}
    else:
        if field == "thinking":
            body[field] = own | {"type": "enabled"}
        if rules["takes_effort"] or effort == "none":
            body["reasoning_effort"] = effort


def _fit_limit(draft: Draft) -> None:
    body, name = draft.body, draft.rules["limit_field"]
    if name and (limits := [limit for key in LIMITS if (limit := body.pop(key, None)) is not None]):
        body[name] = limits[0]
    for key in LIMITS:
        draft.lower(key, draft.rules["output_ceiling"])


def _fit_stops(draft: Draft) -> None:
    stop, most = draft.body.get("stop"), draft.rules["most_stops"]
    stops = stop if isinstance(stop, list) else [stop]
    if most is not None and len(stops) > most:
        draft.body.pop("stop", None)
        draft.recipient.stops([s for s in stops if s and isinstance(s, str)], accepted=False)


def _fit_fields(draft: Draft) -> None:
    """A field that is unknown here stays, since the provider may have added it."""
    body, accepted = draft.body, draft.rules["chat_fields"]
    if accepted is None:
        return
    draft.drop(*(name for name in body if name in _OPTIONAL - accepted))
    draft.refuse(name for name in _FEATURES if name not in accepted)
    for name in [name for name in chat.DEFAULTS if name not in accepted]:
        if body.pop(name, None) not in (None, chat.DEFAULTS[name]):
            raise CannotCarry(f"the target does not take {name}")
    if "stream_options" not in accepted:  # these providers report usage unasked
        body.pop("stream_options", None)
    for ours, theirs in draft.rules["chat_names"].items():
        if ours in body:
            body[theirs] = body.pop(ours)


def _fit_message(message: Json, draft: Draft) -> Json:
    rules, role = draft.rules, message.get("role")
    if role == "developer" and not rules["developer_role"]:
        message = message | {"role": "system"}
    if draft.changes_provider and rules["message_fields"] is not None:
        message = _without_extras(message, rules["message_fields"], draft)
    if rules["signed_calls"]:
        message = edited(message, "tool_calls", signed)
    needs_reasoning = rules["reasoning_beside_calls"] and not message.get("reasoning_content")
    if (
        needs_reasoning
        and role == "assistant"
        and draft.body.get("tools", message.get("tool_calls"))
    ):
        message = message | {"reasoning_content": PLACEHOLDER_REASONING}
    return edited(message, "content", lambda part: _fit_document(part, rules["documents"]))


def _without_extras(message: Json, accepted: frozenset[str], draft: Draft) -> Json:
    if message.get("refusal") and "refusal" not in accepted and not message.get("content"):
        message = message | {"content": message["refusal"]}
    # These two say what the message is, unless they are blank.
    needed = {name for name in ("function_call", "prefix") if message.get(name)}
    extras = [name for name in _MESSAGE_EXTRAS if name not in accepted | needed]
    draft.recipient.dropped += [name for name in extras if message.get(name)]

    def bare_call(call: Json) -> Json:
        if not isinstance(call.get("function"), dict):
            return call
        function = without(call["function"], "parsed_arguments")
        return without(call, "index", "extra_content") | {
            "type": "function",
            "function": function,
        }

    def bare_part(part: Json) -> Json:
        if part.get("cache_control"):
            draft.note("cache_control")
        return without(part, "cache_control")

    if not message.get("tool_calls"):
        extras.append("tool_calls")
    return edited(edited(without(message, *extras), "tool_calls", bare_call), "content", bare_part)


def _fit_document(part: Json, kind: str | None) -> Json:
    if kind == "document_url" and (data := dig(part, "file", "file_data")):
        return {"type": kind, kind: data}
    if kind == "file" and (url := part.get("document_url")):
        if not str(url).startswith("data:"):
            raise CannotCarry("the target takes no PDF by URL")
        name = part.get("document_name") or "document.pdf"
        return {"type": kind, kind: {"filename": name, "file_data": url}}
    return part


def _fit_history(draft: Draft) -> None:
    rules = draft.rules
    renamer = CallRenamer("call_", short=rules["call_ids"] == "short")

    def rename(message: Json) -> Json:
        if "tool_call_id" in message:
            return message | {"tool_call_id": renamer.result(message["tool_call_id"])}
        return edited(message, "tool_calls", lambda c: c | {"id": renamer.call(c.get("id"))})

    if rules["call_ids"] != "any":
        draft.body = edited(draft.body, "messages", rename)
    if not rules["user_after_tool"] and isinstance(draft.body.get("messages"), list):
        messages: list[object] = []
        for message in draft.body["messages"]:
            if dig(messages, -1, "role") == "tool" and dig(message, "role") in ("user", "system"):
                messages.append({"role": "assistant", "content": "OK"})
            messages.append(message)
        draft.body["messages"] = messages


def _describe_schema(draft: Draft) -> None:
    """A strict schema is a guarantee, which words can't give."""
    spec = group(draft.body["response_format"].get("json_schema"))
    if spec.get("strict"):
        raise CannotCarry("the target can't enforce the strict schema in response_format")
    draft.body["response_format"] = {"type": "json_object"}
    draft.note("json_schema (asked for in words)")
    schema = to_text(without(spec, "strict"))
    _instruct(draft, f"Answer with one JSON object that is valid for this schema:\n{schema}")


def _instruct(draft: Draft, words: str) -> None:
    """Adds to the opening system message, since some chat templates take only one."""
    messages = objects(draft.body.get("messages"))
    if dig(messages, 0, "role") == "system" and isinstance(messages[0].get("content"), str):
        words = f"{messages.pop(0)['content']}\n\n{words}"
    draft.body["messages"] = [{"role": "system", "content": words}, *messages]
