"""The `--fault` option: a rule of `Faults`, written as one word."""

import re
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Final

from pipeclient.errors import ErrorCode

from .. import reference_routes
from .faults import Faults

#: For each rule: what follows its name, and what the server then does.
RULES: Final = {
    "delay": (":SECONDS[,HIGH]", "delays each reply by that long, or by a random time up to HIGH"),
    "drop": ("", "runs the handler, and sends no reply"),
    "duplicate": ("", "sends the reply twice"),
    "error": (":CODE[,MESSAGE]", "answers so without the handler; CODE is a number or a name"),
    "disconnect": (":before|after|mid_frame", "resets, relative to the handler or its reply"),
    "hold": ("[:COUNT[,reverse]]", "keeps replies for ever, or once until it has COUNT of them"),
    "trickle": (":SIZE[,PAUSE]", "writes SIZE bytes at a time, PAUSE seconds apart"),
    "freeze": ("", "neither reads nor writes, and keeps the socket open"),
}
_OPTIONS: Final = ("type", "rate", "times")
_TYPES: Final = {name: type for name, type in vars(reference_routes).items() if name.isupper()}


def add_fault(faults: Faults, text: str, routes: Container[object] | None = None) -> None:
    """Add the rule `NAME[:VALUE,...][,OPTION=VALUE,...]`, or raise `ValueError`.

    A name after `type=` must be a reference route's, or in `routes` if those are given.
    """
    name, *words = text.replace(":", ",", 1).split(",")
    if name not in RULES:
        raise ValueError(f"there is no rule {name!r}; the rules are {', '.join(RULES)}")
    options: Any = {}
    while words and (found := re.fullmatch(r"\s*(\w+)\s*=(.*)", words[-1])):
        option, value = found.groups()
        if option not in _OPTIONS:
            raise ValueError(f"there is no option {option!r}; they are {', '.join(_OPTIONS)}")
        if option in options:
            raise ValueError(f"{option} is given twice")
        options[option] = _parse_type(value, routes) if option == "type" else _parse_number(value)
        words.pop()
    match name, words:
        case "delay", [seconds]:
            faults.delay(_parse_number(seconds), **options)
        case "delay", [low, high]:
            faults.delay((_parse_number(low), _parse_number(high)), **options)
        case "drop" | "duplicate" | "freeze", []:
            getattr(faults, name)(**options)
        case "error", [code, *message]:
            faults.error(_parse_number(code, ErrorCode.__members__), ",".join(message), **options)
        case "disconnect", [when]:
            faults.disconnect(when, **options)  # type: ignore[arg-type]
        case "hold", []:
            faults.hold(**options)
        case "hold", [count] | [count, "reverse"]:
            faults.hold(**options).release(_parse_number(count), reverse=len(words) == 2)
        case "trickle", [_] | [_, _]:
            faults.trickle(*map(_parse_number, words), **options)
        case _:
            raise ValueError(f"this rule is written {name}{RULES[name][0]}")


def _parse_type(text: str, routes: Container[object] | None) -> Any:
    name = text.strip()
    if routes is not None and name in routes:
        return name
    try:
        return _parse_number(name, _TYPES)
    except ValueError as error:
        if routes is None:
            return name
        raise ValueError(f"{error}, nor the name of a route") from None


def _parse_number(text: str, names: Mapping[str, int] | None = None) -> Any:
    if names and text.upper() in names:
        return names[text.upper()]
    for parse in (int, partial(int, base=0), float):
        with suppress(ValueError):
            return parse(text)
    others = f", nor one of {', '.join(names)}" if names else ""
    raise ValueError(f"{text!r} is not a number{others}")
