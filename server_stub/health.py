"""Whether a server asks for traffic."""

from collections.abc import Callable


class Health:
    """`listeners` are called, on any thread, after `is_serving` has changed."""

    def __init__(self) -> None:
        self.is_serving = True
        self.listeners: dict[Callable[[], None], None] = {}

    def set_serving(self, is_serving: bool) -> None:
        was_serving, self.is_serving = self.is_serving, is_serving
        if is_serving != was_serving:
            for listener in list(self.listeners):
                listener()
