"""Conversion between JSON and the values of a codec, which has more types."""

import base64
import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from ..wire.json_schema import Schema, get_alternatives
from .description import suggest_names


def parse_json(text: bytes | str) -> Any:
    """Fractions are `Decimal`s, so that a decimal field keeps every digit."""
    try:
        return json.loads(text, parse_float=Decimal)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"invalid JSON: {error}") from None


def convert_from_json(value: Any, schema: Any, root: Schema, path: str = "$") -> Any:
    """Restore the types that JSON lacks, and refuse fields that the server would ignore.

    All other validation is the server's.
    """
    alternatives = get_alternatives(schema, root)
    match value:
        case dict():
            return _convert_object(value, _select_schema(alternatives, value), root, path)
        case list():
            schema = _select_schema(alternatives, value)
            prefix, rest = schema.get("prefixItems", []), schema.get("items")
            return tuple(  # Hashable, for a map's key.
                convert_from_json(
                    item, prefix[index] if index < len(prefix) else rest, root, f"{path}[{index}]"
                )
                for index, item in enumerate(value)
            )
        case str():
            strings = [
                each
                for each in alternatives
                if each.get("type", "string") == "string" and value in each.get("enum", [value])
            ]
            if strings and all(each.get("contentEncoding") == "base64" for each in strings):
                try:
                    return base64.b64decode(value, validate=True)
                except ValueError:
                    raise ValueError(f"expected bytes in base64 at `{path}`") from None
        case Decimal():
            is_decimal = any(each.get("format") == "decimal" for each in alternatives)
            return str(value) if is_decimal else float(value)
    return value


def _select_schema(alternatives: list[Schema], value: dict[str, Any] | list[Any]) -> Schema:
    """Return the member of a union that has the JSON type and the tag of `value`, or else `{}`."""
    json_type = "object" if isinstance(value, dict) else "array"
    candidates = [each for each in alternatives if each.get("type") == json_type]
    if len(candidates) == 1:
        return candidates[0]
    for each in candidates:
        if isinstance(value, dict):  # The tag is the first property.
            name, tag_schema = next(iter(each["properties"].items()))
            tags = [value.get(name)]
        else:
            tag_schema, tags = each["prefixItems"][0], value[:1]
        if tag_schema.get("enum") == tags:
            return each
    return {}


def _convert_object(value: dict[str, Any], schema: Schema, root: Schema, path: str) -> Any:
    properties, key_schema = schema.get("properties"), schema.get("propertyNames", {})
    converted = {}
    for name, item in value.items():
        item_path = f"{path}.{name}"
        if properties is None:
            item_schema = schema.get("additionalProperties")
        elif (item_schema := properties.get(name)) is None:
            hint = suggest_names(name, list(properties)) or f"; it has {', '.join(properties)}"
            raise ValueError(f"the request has no field `{item_path}`{hint if properties else ''}")
        if (content_schema := key_schema.get("contentSchema")) is None:
            key = convert_from_json(name, key_schema, root, item_path)
        else:
            try:
                key = convert_from_json(parse_json(name), content_schema, root)
                hash(key)
            except ValueError, TypeError:
                text = f"expected a key of type {content_schema['type']} at `{item_path}`"
                raise ValueError(text) from None
        converted[key] = convert_from_json(item, item_schema, root, item_path)
    return converted


def format_json(value: Any, convert_scalar: Callable[[Any], Any]) -> bytes:
    """Return one line of JSON. A key that does not convert to a string becomes its JSON text."""

    def convert_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {convert_key(key): convert_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return list(map(convert_value, value))
        return value if isinstance(value, str | int | float | None) else convert_scalar(value)

    def convert_key(key: Any) -> str:
        return key if isinstance(key := convert_value(key), str) else json.dumps(key)

    # This handler writes a lone surrogate as `\udcff`, which is its escape in JSON too.
    return json.dumps(convert_value(value), ensure_ascii=False).encode(errors="backslashreplace")
