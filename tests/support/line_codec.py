"""A text protocol with every feature of the codec interface. A line is `KIND ID TEXT`."""

from pipeclient import Message, RemoteError
from pipeclient.codecs import (
    BufferedCodec,
    Cancellation,
    PeerCancel,
    PeerRequest,
    Push,
    Reply,
    Write,
)


class LineCodec(BufferedCodec):
    """The ID `-` stands for None."""

    action = "discard_reply"
    is_ordered = False

    def __init__(self, **attributes):
        vars(self).update(attributes)
        self.blocking_ids = set()

    def encode_request(self, id, message):
        if b"\n" in message.body:
            raise ValueError("the body has a line break")
        (self.blocking_ids.add if message.body == b"block" else self.blocking_ids.discard)(id)
        return b"request %b %b\n" % (b"-" if self.is_ordered else b"%d" % id, message.body)

    def encode_notification(self, message):
        if b"\n" in message.body:
            raise ValueError("the body has a line break")
        return b"push - %b\n" % message.body

    def encode_reply(self, token, result):
        id = b"-" if token is None else b"%d" % token
        if isinstance(result, RemoteError):
            return b"error %b %d\n" % (id, result.code)
        if b"\n" in result.body:
            raise ValueError("the body has a line break")
        return b"reply %b %b\n" % (id, result.body if result.value is None else result.value)

    def encode_keepalive(self):
        return b"ping - \n"

    def cancel_request(self, id):
        return Cancellation(self.action, b"" if self.is_ordered else b"cancel %d \n" % id)

    def is_blocking_request(self, id):
        return id in self.blocking_ids

    def parse_frame(self):
        kind, id, text = (yield from self.read_until(b"\n")).split(b" ", 2)
        id, message = None if id == b"-" else int(id), Message(text, value=text.upper())
        match kind:
            case b"reply" | b"item":
                yield Reply(id, message, is_final=kind == b"reply")
            case b"error":
                yield Reply(id, RemoteError(int(text), "refused"))
            case b"request":
                yield PeerRequest(id, message)
            case b"cancel":
                yield PeerCancel(id)
            case b"push":
                yield Push(message)
            case b"ping":
                yield Write(b"pong - \n")
