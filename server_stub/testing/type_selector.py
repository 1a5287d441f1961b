"""What the test kit accepts as a `type`."""

from typing import Any

from pipeclient.limits import validate_count
from pipeclient.message import MessageType
from pipeclient.typed import BaseMethod
from pipeclient.wire.prefix import pack_name

#: A number, a name, or a typed method of any shape.
type TypeSelector = MessageType | BaseMethod[Any, Any]


def get_message_type(selector: TypeSelector) -> MessageType:
    return selector.type if isinstance(selector, BaseMethod) else selector


def resolve_type_filter(selector: TypeSelector | None) -> MessageType | None:
    """Return the message type, or None for all. Raise if no request could have it."""
    if selector is None:
        return None
    type = get_message_type(selector)
    if isinstance(type, str):
        pack_name(type)
    elif isinstance(type, int):
        validate_count("type", type, minimum=0)
    else:
        raise TypeError(f"type must be a number, a name or a typed method, not {type!r:.60}")
    return type
