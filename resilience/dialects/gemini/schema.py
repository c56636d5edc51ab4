"""Gemini's OpenAPI-style `Schema`, and JSON Schema as Gemini takes it."""

from resilience.dialects.payloads import Json, parse
from resilience.dialects.translation import schemas
from resilience.dialects.translation.fields import Fields
from resilience.dialects.translation.neutral import JsonOutput
from resilience.dialects.translation.recipient import Recipient

_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
_VERBATIM = ("title", "description", "default", "format", "pattern", "minimum", "maximum")
_COUNTS = {
    f"{bound}_{what}": f"{bound}{what.title()}"
    for bound in ("min", "max")
    for what in ("items", "length", "properties")
}
_OUTPUT_KEYWORDS = schemas.CORE_KEYWORDS | (
    {"$id", "$anchor", "format", "prefixItems", "minItems", "maxItems", "minimum", "maximum"}
)


def to_json_schema(schema: Fields) -> Json:
    converted = {key: schema.raw[key] for key in _VERBATIM if key in schema}
    kind = schema.text("type").lower()
    if kind in _TYPES:
        converted["type"] = kind
    elif kind not in ("", "type_unspecified"):
        raise schema.unsupported("type")
    converted |= _constraints(schema, kind) | _inner_schemas(schema)
    if schema.flag("nullable"):
        converted = _or_null(converted)
    schema.close(hints=("example",), ignored=(*_VERBATIM, "property_ordering"))
    return converted


def _constraints(schema: Fields, kind: str) -> Json:
    found: Json = {}
    for key in filter(schema.__contains__, _COUNTS):
        # Protobuf writes 64-bit integers as strings.
        count = parse(schema.text(key)) if schema.is_text(key) else schema.count(key)
        if type(count) is not int:
            raise schema.problem(key, "has the wrong type")
        found[_COUNTS[key]] = count
    if values := schema.get("enum", list):
        # The members are strings, whatever the type.
        numeric = kind in ("integer", "number", "boolean")
        found["enum"] = [parse(v) if numeric and isinstance(v, str) else v for v in values]
    if required := schema.strings("required"):
        found["required"] = required
    if reference := schema.text("ref"):
        found["$ref"] = reference.replace("#/defs/", "#/$defs/")
    return found


def _inner_schemas(schema: Fields) -> Json:
    found: Json = {}
    for key, keyword in (("properties", "properties"), ("defs", "$defs")):
        if (named := schema.get(key, dict)) is not None:
            found[keyword] = {
                name: to_json_schema(schema.nested(inner, key)) for name, inner in named.items()
            }
    if "items" in schema:
        found["items"] = to_json_schema(schema.child("items"))
    if options := schema.children("any_of"):
        found["anyOf"] = [to_json_schema(option) for option in options]
    if isinstance(schema.raw.get("additional_properties"), bool):
        found["additionalProperties"] = schema.flag("additional_properties")
    elif "additional_properties" in schema:
        found["additionalProperties"] = to_json_schema(schema.child("additional_properties"))
    return found


def _or_null(schema: Json) -> Json:
    if "type" in schema and "enum" not in schema and "anyOf" not in schema:
        return schema | {"type": [schema["type"], "null"]}
    return {"anyOf": [schema, {"type": "null"}]}


def for_output(output: JsonOutput, recipient: Recipient) -> Json:
    schema = schemas.described(output)
    schemas.restrict(schema, lambda keyword, _: keyword in _OUTPUT_KEYWORDS, recipient.dropped)
    return schema
