"""Resolve many names at once, with dnspython as the codec.

python examples/dns_lookup.py udp://127.0.0.1:53 example.com example.org
"""

import sys

import dns.exception
import dns.message
import dns.rcode
import trio

import pipeclient
from pipeclient.layouts import DNS_TCP, DNS_UDP


async def main(address: str, *names: str) -> None:
    layout = DNS_UDP if address.startswith("udp://") else DNS_TCP
    queries = [dns.message.make_query(name, "A") for name in names]
    async with pipeclient.connect(address, layout=layout, timeout=5) as client:
        replies = await client.call_many((query.to_wire() for query in queries), idempotent=True)
    for name, query, reply in zip(names, queries, replies, strict=True):
        response = dns.message.from_wire(reply.body, raise_on_truncation=True)
        # The client matches only the ID. Comparing the question too makes forgery harder.
        if not query.is_response(response):
            sys.exit(f"the reply for {name} does not match its query")
        records = [str(record) for records in response.answer for record in records]
        print(name, *records or [dns.rcode.to_text(response.rcode())])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        trio.run(main, *sys.argv[1:])
    except (pipeclient.PipeError, dns.exception.DNSException, ValueError) as error:
        sys.exit(str(error))
