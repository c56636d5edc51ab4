"""Applies a target's rules to a Gemini body, whose keys may be in camel case or snake case."""

from resilience.dialects.payloads import Json, objects, without
from resilience.dialects.translation.errors import CannotCarry
from resilience.dialects.translation.ids import PLACEHOLDER_SIGNATURE
from resilience.fitting.draft import Draft, budget_within
from resilience.fitting.edits import edited, group, spelled
from resilience.fitting.reasoning import GEMINI_BUDGETS, nearest
from resilience.fitting.rules import Effort

_LOWEST_BUDGET = 512  # Gemini 2.5 Flash-Lite's, which is the highest of the family's minimums
_LEVELS: tuple[Effort, ...] = ("low", "high")  # the two that every Gemini 3 text model takes


def apply(draft: Draft) -> None:
    body, rules = draft.body, draft.rules
    key = spelled(body, "generation_config")
    config = dict(group(body.get(key)))
    is_json = config.get(spelled(config, "response_mime_type")) == "application/json"
    if is_json and body.get("tools") and not rules["json_beside_tools"]:
        raise CannotCarry("the target model takes no JSON output together with tools")
    for name in rules["unsupported"]:
        if config.pop(spelled(config, name), None) is not None:
            draft.note(name)
    draft.refuse(spelled(body, name) for name in rules["refused"])
    _fit_thinking(draft, config)
    if config != group(body.get(key)):
        draft.put(key, config)
    if rules["signed_calls"]:
        draft.body = edited(body, "contents", with_signature)


def _fit_thinking(draft: Draft, config: Json) -> None:
    key, limit = (
        spelled(config, "thinking_config"),
        config.get(spelled(config, "max_output_tokens")),
    )
    rules, asked, given = draft.rules, draft.reasoning, group(config.get(key))
    effort = draft.choose_effort(limit)
    if rules["efforts"] == ():
        config.pop(key, None)
    if effort is None or draft.keeps_reasoning_fields(effort):
        return
    level, budget = spelled(given, "thinking_level"), spelled(given, "thinking_budget")
    if asked and budget in given and (asked.effort != "none" or effort == "none"):
        return  # every model that thinks takes a budget, though not always one of zero
    if asked and level in given and asked.effort == effort and rules["thinking"] != "budget":
        return
    kept = without(given, level, budget)
    if rules["thinking"] != "budget":
        config[key] = kept | {level: str(nearest(effort, rules["efforts"] or _LEVELS)).upper()}
    elif effort == "none":
        config[key] = kept | {budget: 0}
    else:
        wanted = min((asked and asked.budget) or GEMINI_BUDGETS[effort], GEMINI_BUDGETS["max"])
        config[key] = kept | {budget: budget_within(limit, wanted, _LOWEST_BUDGET)}


def with_signature(content: Json) -> Json:
    """Gemini signs only the first of its parallel calls, so one signature is enough."""
    calls = [
        part for part in objects(content.get("parts")) if spelled(part, "function_call") in part
    ]
    if not calls or calls[0].get(key := spelled(calls[0], "thought_signature")):
        return content
    first = calls[0]
    return edited(content, "parts", lambda p: p | {key: PLACEHOLDER_SIGNATURE} if p is first else p)
