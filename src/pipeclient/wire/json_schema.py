"""Navigation in the JSON Schemas of a server's description."""

from typing import Any

type Schema = dict[str, Any]


def get_alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Return the members of `schema`, with each `anyOf` expanded and each `$ref` resolved."""
    alternatives, pending, seen_ids = [], [schema], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen_ids:
            continue
        seen_ids.add(id(schema))
        if "$ref" in schema:
            pending.append(root["$defs"][schema["$ref"].removeprefix("#/$defs/")])
        elif "anyOf" in schema:
            pending += schema["anyOf"]
        else:
            alternatives.append(schema)
    return alternatives
