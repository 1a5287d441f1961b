"""The bodies that every implementation sends."""

import json
import random
from datetime import UTC, datetime
from functools import cache
from itertools import cycle, islice

KIB = 2**10
MIB = 2**20
MIXED_SIZES = (16,) * 48 + (4 * KIB,) * 15 + (256 * KIB,)


def get_sizes(size):
    """Return `size`, a byte count or a tuple of byte counts, as a tuple."""
    return (size,) if isinstance(size, int) else size


def get_body_count(size, *, max_bytes, max_count):
    """Return how many bodies of `size` fit in `max_bytes`, from 1 to `max_count`."""
    sizes = get_sizes(size)
    return max(1, min(max_count, max_bytes * len(sizes) // sum(sizes)))


@cache
def get_bodies(size):
    """Return distinct bodies, to detect mismatched replies. They are ASCII, for JSON peers."""
    generator = random.Random(0)
    lengths = repeat_items(
        get_sizes(size), max(2, get_body_count(size, max_bytes=8 * MIB, max_count=1024))
    )
    generator.shuffle(lengths)
    return [generator.randbytes(length // 2).hex().encode() for length in lengths]


@cache
def get_json_bodies(size):
    """Return distinct JSON arrays of at least `size` bytes, like the pages of an order listing."""
    generator = random.Random(0)

    def create_order():
        return {
            "id": generator.randrange(10**8),
            "customer": f"customer-{generator.randrange(10**4)}",
            "status": generator.choice(["pending", "paid", "shipped", "cancelled"]),
            "currency": generator.choice(["EUR", "USD", "JPY"]),
            "amount": generator.randrange(10**5) / 100,
            "quantity": generator.randrange(1, 20),
            "created_at": datetime.fromtimestamp(generator.randrange(17 * 10**8, 18 * 10**8), UTC),
            "is_gift": generator.random() < 0.1,
        }

    def create_body():
        orders, length = [], 0
        while length < size:
            orders.append(json.dumps(create_order(), separators=",:", default=datetime.isoformat))
            length += len(orders[-1]) + 1
        return f"[{','.join(orders)}]".encode()

    return [create_body() for _ in range(64)]


def repeat_items(items, count):
    return list(islice(cycle(items), count))


def encode_item_request(size, count):
    """Return the request body for a stream, an upload or a sequence of pushes."""
    return json.dumps([get_sizes(size), count]).encode()


def decode_item_count(item_request):
    return json.loads(item_request)[1]


def generate_items(item_request):
    """Return the items for a request from `encode_item_request`."""
    sizes, count = json.loads(item_request)
    return islice(cycle(get_bodies(tuple(sizes))), count)


def create_record_fields(body):
    """Return the fields of a message in the typed rows."""
    return {"id": int(body[:6], 16), "name": body[:12].decode(), "tags": ["a", "b"], "data": body}
