"""A client that uses each method once: `python -m ledger ADDRESS`."""

import os
import sys

from msgspec import msgpack

from pipeclient import ErrorCode, Message, PipeError, RemoteError, blocking

from . import api


def confirm_transfer(request: Message) -> bytes:
    if request.type != api.CONFIRM_TRANSFER.type:
        raise RemoteError(ErrorCode.UNKNOWN_TYPE)
    print("confirming", api.CONFIRM_TRANSFER.decode_request(request))
    return msgpack.encode(True)


def run_client(address: str, token: str) -> None:
    with blocking.Client(address, headers={"token": token}, on_request=confirm_transfer) as client:
        deposits = [api.Deposit("checking", 250_000), api.Deposit("savings", 500)]
        print("imported", client.invoke(api.IMPORT_DEPOSITS, deposits))
        print(client.invoke(api.TRANSFER, api.Transfer("checking", "savings", 200_000)))
        try:
            client.invoke(api.TRANSFER, api.Transfer("checking", "savings", 10**9))
        except api.InsufficientFunds as error:
            print("refused at a balance of", error.details["balance"])
        print(client.invoke(api.GET_BALANCE, "savings"))
        with client.invoke_stream(api.LIST_ENTRIES, "checking") as entries:
            print("entries", list(entries))
        with client.invoke_stream(api.GET_BALANCES) as stream:
            for account in ("checking", "savings"):
                stream.send(account)
                print(next(stream))


if __name__ == "__main__":
    if len(sys.argv) != 2 or "LEDGER_TOKEN" not in os.environ:
        sys.exit("usage: LEDGER_TOKEN=... python -m ledger ADDRESS")
    try:
        run_client(sys.argv[1], os.environ["LEDGER_TOKEN"])
    except (PipeError, ValueError) as error:
        sys.exit(f"ledger: {error}")
