"""JSON Schema as Anthropic's structured outputs and strict tools take it."""

from copy import deepcopy
from typing import Any

from resilience.dialects.payloads import Json
from resilience.dialects.translation import schemas
from resilience.dialects.translation.errors import CannotCarry
from resilience.dialects.translation.neutral import JsonOutput, Tool
from resilience.dialects.translation.recipient import Recipient

_KEYWORDS = schemas.CORE_KEYWORDS | {"const", "allOf", "default"}
_LIMITED_KEYWORDS = {"minItems": (0, 1), "format": (*schemas.CORE_FORMATS, "uri")}


def for_output(output: JsonOutput, recipient: Recipient) -> Json:
    schema = schemas.described(output)
    schemas.restrict(schema, _is_enforced, recipient.dropped)
    if not _close(schema):
        raise CannotCarry("the target takes no output schema that is recursive or has open objects")
    return {"type": "json_schema", "schema": schema}


def for_tool(tool: Tool, recipient: Recipient) -> Json:
    schema = schemas.parameters(tool.schema)
    if not schema.keys().isdisjoint(("anyOf", "oneOf", "allOf")):
        raise CannotCarry("the target takes no tool schema with a union at its root")
    if tool.strict:
        closed = deepcopy(schema)
        keywords = (item for node in schemas.nodes(closed) for item in node.items())
        if _close(closed) and all(_is_enforced(*item) for item in keywords):
            return {"input_schema": closed, "strict": True}
        recipient.dropped.append("strict")
    return {"input_schema": schema}


def _close(schema: Json) -> bool:
    return schemas.close_objects(schema) and not schemas.is_recursive(schema)


def _is_enforced(keyword: str, value: Any) -> bool:
    return keyword in _KEYWORDS or value in _LIMITED_KEYWORDS.get(keyword, ())
