"""The JSON Schema of a typed method's request or reply."""

import json
import math
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import inspect

from pipeclient.wire.json_schema import Schema, get_alternatives


def create_schema(value_type: Any) -> Schema | None:
    """Return None for a type that JSON cannot express, such as `msgpack.Ext`."""
    try:
        text = json.dumps(msgspec.to_builtins(msgspec.json.schema(value_type), str_keys=True))
    except TypeError:
        return None
    schema: Schema = json.loads(text, object_hook=_remove_non_finite)
    # msgspec omits the type of a map's keys, which a msgpack caller has to know.
    pending, seen_ids = [(inspect.type_info(value_type), schema)], set()
    while pending:
        info, node = pending.pop()
        if (id(info), id(node)) not in seen_ids:
            seen_ids.add((id(info), id(node)))
            for alternative in get_alternatives(node, schema):
                is_map = alternative.get("type") == "object" and "properties" not in alternative
                if is_map and isinstance(info, inspect.DictType | inspect.FrozenDictType):
                    if key_schema := _create_key_schema(info.key_type):
                        alternative["propertyNames"] = key_schema
                    pending.append((info.value_type, alternative.get("additionalProperties", {})))
                else:
                    pending += _pair_members(info, alternative)
    return schema


def _remove_non_finite(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity or NaN, which can be a field's default."""

    def is_finite(value: object) -> bool:
        if isinstance(value, list):
            return all(map(is_finite, value))
        return not isinstance(value, float) or math.isfinite(value)

    return {name: value for name, value in fields.items() if is_finite(value)}


def _pair_members(info: inspect.Type, schema: Schema) -> Iterator[tuple[inspect.Type, Any]]:
    """Yield the types inside `info` with their schemas; none if `schema` is another type's."""
    items, properties = schema.get("prefixItems", []), schema.get("properties", {})
    match info:
        case inspect.Metadata():
            yield info.type, schema
        case inspect.UnionType():
            yield from ((member, schema) for member in info.types)
        case inspect.CollectionType():
            yield info.item_type, schema.get("items")
        case inspect.TupleType():
            yield from zip(info.item_types, items, strict=False)
        case inspect.NamedTupleType():
            yield from zip((field.type for field in info.fields), items, strict=False)
        case inspect.StructType(array_like=True):
            tags = [] if info.tag is None else [{"enum": [info.tag]}]
            if items[: len(tags)] == tags:
                yield from zip(
                    (each.type for each in info.fields), items[len(tags) :], strict=False
                )
        case inspect.StructType(tag_field=str(name)) if properties.get(name) != {
            "enum": [info.tag]
        }:
            pass
        case inspect.StructType() | inspect.DataclassType() | inspect.TypedDictType():
            yield from ((field.type, properties.get(field.encode_name)) for field in info.fields)


def _create_key_schema(info: inspect.Type) -> Schema | None:
    """Return `propertyNames` for keys that are not strings in msgpack."""
    match info:
        case inspect.Metadata():
            return _create_key_schema(info.type)
        case inspect.BytesType():
            return {"contentEncoding": "base64"}
        case inspect.IntType():
            json_type = "integer"
        case inspect.EnumType() if all(isinstance(each.value, int) for each in info.cls):
            json_type = "integer"
        case inspect.LiteralType() if all(isinstance(each, int) for each in info.values):
            json_type = "integer"
        case inspect.FloatType():
            json_type = "number"
        case inspect.BoolType():
            json_type = "boolean"
        case inspect.TupleType() | inspect.VarTupleType() | inspect.NamedTupleType():
            json_type = "array"
        case _:
            return None
    return {"contentMediaType": "application/json", "contentSchema": {"type": json_type}}
