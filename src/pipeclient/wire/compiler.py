"""Generates the functions that encode and decode one header, as `dataclasses` generates methods.

This avoids iterating over the fields for every frame. The generated source contains only integers
and fixed identifiers: the layout's strings are passed as variables.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, Final

from .fields import Const, Field, Id, Length, Type, Value
from .frames import NOTIFY, Frame
from .header import HeaderFormat

type EncodeFrames = Callable[[Sequence[Frame]], list[bytes]]
type DecodeFrames = Callable[[bytes, int, list[Frame]], tuple[int, int]]
type BuildFrame = Callable[[bytes, bytes], Frame]
type ClassifyFrame = Callable[[int, int, dict[str, int], bytes], int]

#: The key, among a frame's values, of a type stored inside the body. No Value has this name.
TYPE_KEY: Final = ""

_STRUCT_CODES: Final = frozendict({1: "B", 2: "H", 3: "3s", 4: "I", 8: "Q"})
_VARIABLES: Final = ((Length, "length"), (Id, "id"), (Type, "type"))

_ENCODER_TEMPLATE: Final = """
def encode_frames(frames):
    parts = []
    for _, id, _, type, _, values, body, size in frames:
        parts.append(pack({arguments}))
        parts.append({body_code})
    return parts
"""

_DECODER_TEMPLATE: Final = """
def decode_frames(data, max_frame, frames):
    start, available = 0, len(data)
    while start + {header_size} <= available:
        {variables}, = unpack(data, start)
        {convert}
        size = {size}
        if not ({header_size} <= size <= max_frame{constants_match}):
            validate_prefix(data[start : start + {header_size} + 32], max_frame)
        end = start + size
        if end > available:
            return start, size
        headers = {headers}
        body = data[start + {body_at} : end]
        frames.append({frame})
        start = end
    if start < available:
        validate_prefix(data[start:], max_frame)
    return start, 0

def build_frame(head, body):
    {variables}, = unpack(head)
    {convert}
    size = {body_at} + len(body)
    headers = {headers}
    return {frame}
"""


def compile_encoder(header: HeaderFormat) -> EncodeFrames:
    arguments = []
    for offset, field in header.field_offsets:
        if isinstance(field, Length):
            value = f"size - {header.length_adjustment}"
        elif isinstance(field, Const):
            value = str(int(field.value))
        elif isinstance(field, Id):
            value = "id"
        elif isinstance(field, Type):
            value = "type" if offset < header.body_at else f"values[{TYPE_KEY!r}]"
        else:
            value = f"values[name{offset}]"
        arguments.append(
            _format_int24_call(f"({value}).to_bytes(3", field) if field.size == 3 else value
        )
    overlap = header.size - header.body_at
    body_code = f"body[{overlap}:]" if overlap else "body"
    source = _ENCODER_TEMPLATE.format(arguments=", ".join(arguments), body_code=body_code)
    encode: EncodeFrames = _compile_source(source, header)["encode_frames"]
    return encode


def compile_decoder(
    header: HeaderFormat, kind: int | ClassifyFrame, notify_id: int | None
) -> tuple[DecodeFrames, BuildFrame]:
    """Frames with `notify_id` are NOTIFY; `kind` is the kind of the others, or computes it."""
    variables, convert, constants, values = [], [], [], []
    for offset, field in header.field_offsets:
        variable = next((v for k, v in _VARIABLES if isinstance(field, k)), f"field{offset}")
        variables.append(variable)
        if field.size == 3:
            convert.append(f"{variable} = {_format_int24_call(f'from_bytes({variable}', field)}")
        if isinstance(field, Const):
            constants.append(f" and {variable} == {int(field.value)}")
        elif isinstance(field, Value):
            values.append(f"name{offset}: {variable}")
    type_code = "type" if header.type else "0"
    kind_code = f"classify(id, {type_code}, headers, body)" if callable(kind) else str(kind)
    if notify_id is not None:
        kind_code = f"{NOTIFY} if id == {int(notify_id)} else {kind_code}"
    source = _DECODER_TEMPLATE.format(
        header_size=header.size,
        body_at=header.body_at,
        variables=", ".join(variables),
        convert="; ".join(convert),
        size=f"length + {header.length_adjustment}" if header.length else "available",
        constants_match="".join(constants),
        headers=f"{{{', '.join(values)}}}",
        frame=f"({kind_code}, id, 0, {type_code}, 0, headers, body, size)",
    )
    names = _compile_source(source, header, classify=kind, validate_prefix=header.validate_prefix)
    return names["decode_frames"], names["build_frame"]


def _format_int24_call(call: str, field: Field) -> str:
    """Complete a call to `to_bytes` or `from_bytes`: struct has no three-byte integer."""
    return f"{call}, order, signed=True)" if field.signed else f"{call}, order)"


def _compile_source(source: str, header: HeaderFormat, **names: Any) -> dict[str, Any]:
    fields = (field for _, field in header.field_offsets)
    codes = (_STRUCT_CODES[f.size].lower() if f.signed else _STRUCT_CODES[f.size] for f in fields)
    header_struct = struct.Struct((">" if header.byte_order == "big" else "<") + "".join(codes))
    names |= {f"name{offset}": f.name for offset, f in header.field_offsets if isinstance(f, Value)}
    names |= {"pack": header_struct.pack, "unpack": header_struct.unpack_from}
    names |= {"from_bytes": int.from_bytes, "order": header.byte_order}
    exec(compile(source, "<pipeclient layout>", "exec"), names)
    return names
