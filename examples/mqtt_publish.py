"""An MQTT 3.1.1 codec. This subscribes to a topic, publishes each argument, and prints the echoes.

python examples/mqtt_publish.py ADDRESS TOPIC TEXT...
"""

import sys

import trio

import pipeclient
from pipeclient import Message, RemoteError
from pipeclient.codecs import BufferedCodec, Push, Reply, Write

CONNECT, CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP, SUBSCRIBE, SUBACK = range(1, 10)
PINGREQ, PINGRESP = 12, 13


def pack_string(text: str) -> bytes:
    return len(data := text.encode()).to_bytes(2) + data


def pack_packet(kind: int, flags: int, payload: bytes = b"") -> bytes:
    header, size = bytearray([kind << 4 | flags]), len(payload)
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes(header) + bytes([size]) + payload


class MqttCodec(BufferedCodec):
    """Publishes at QoS 2, and subscribes at QoS 1. The topic is the header `topic`."""

    max_id = 65_535
    keepalive_interval = 30

    def encode_request(self, id, message):
        if message.type == CONNECT:  # A clean session, with a keep-alive of 60 s.
            return pack_packet(CONNECT, 0, pack_string("MQTT") + b"\4\2\0\x3c" + pack_string(""))
        topic = pack_string(message.headers["topic"])
        if message.type == SUBSCRIBE:
            return pack_packet(SUBSCRIBE, 2, id.to_bytes(2) + topic + b"\1")
        return pack_packet(PUBLISH, 4, topic + id.to_bytes(2) + message.body)

    def encode_keepalive(self):
        return pack_packet(PINGREQ, 0)

    def parse_frame(self):
        kind, flags = divmod((yield from self.read_exactly(1))[0], 16)
        size = 0
        for shift in (0, 7, 14, 21):
            [byte] = yield from self.read_exactly(1)
            size |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        payload = yield from self.read_exactly(size)
        number = int.from_bytes(payload[:2])  # A packet ID, or the length of a topic.
        if kind == CONNACK:  # It has no packet ID, and answers the only request so far.
            code = payload[1]
            yield Reply(None, RemoteError(code, "connection refused") if code else Message(b""))
        elif kind == SUBACK and payload[2] == 0x80:
            yield Reply(number, RemoteError(0x80, "subscription refused"))
        elif kind in (SUBACK, PUBCOMP):
            yield Reply(number, Message(b""))
        elif kind == PUBREC:
            yield Write(pack_packet(PUBREL, 2, payload[:2]))
        elif kind == PUBLISH:
            topic, body = payload[2 : 2 + number].decode(), payload[2 + number :]
            if flags & 6:
                yield Write(pack_packet(PUBACK, 0, body[:2]))
                body = body[2:]
            yield Push(Message(body, headers={"topic": topic}))
        elif kind != PINGRESP:
            raise pipeclient.ProtocolError(f"unexpected MQTT packet of type {kind}")


async def main(address: str, topic: str, texts: list[str]) -> None:
    send_channel, receive_channel = trio.open_memory_channel[Message](len(texts))

    async def start_session(client):
        await client.call(b"", type=CONNECT)
        await client.call(b"", type=SUBSCRIBE, headers={"topic": topic})

    # A broker accepts only a few unfinished QoS 2 exchanges; mosquitto's default is 20.
    limits = pipeclient.Limits(max_in_flight=16)
    async with pipeclient.connect(
        address, codec=MqttCodec, limits=limits, on_connect=start_session, on_push=send_channel.send
    ) as client:
        await client.call_many(map(str.encode, texts), type=PUBLISH, headers={"topic": topic})
        for _ in texts:
            message = await receive_channel.receive()
            print(f"{message.headers['topic']!r}: {message.body.decode(errors='replace')!r}")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    try:
        trio.run(main, sys.argv[1], sys.argv[2], sys.argv[3:])
    except (pipeclient.PipeError, ValueError) as error:
        sys.exit(str(error))
