"""The ledger's server. Its handlers work on trio and on asyncio."""

import hmac
import os
from collections import Counter, defaultdict
from collections.abc import AsyncIterator

from pipeclient import ErrorCode, Message, PipeError, RemoteError
from server_stub import CallNext, Interceptor, Request, Server, Values

from . import api


class Ledger:
    def __init__(self) -> None:
        self._balances = Counter[str]()
        self.entries = defaultdict[str, list[int]](list)

    def get_balance(self, account: str) -> api.Balance:
        if account not in self._balances:
            raise RemoteError(api.UNKNOWN_ACCOUNT, "no such account", {"account": account})
        return api.Balance(account, self._balances[account])

    def add_entry(self, account: str, amount: int) -> None:
        self._balances[account] += amount
        self.entries[account].append(amount)


def create_authenticator(token: str) -> Interceptor:
    async def check_token(request: Request, call_next: CallNext) -> bytes | Message:
        if not hmac.compare_digest(request.headers.get("token", "").encode(), token.encode()):
            raise RemoteError(ErrorCode.UNAUTHORIZED, "invalid token")
        return await call_next(request)

    return check_token


async def require_confirmation(transfer: api.Transfer, request: Request) -> None:
    try:
        is_confirmed = await request.peer.invoke(api.CONFIRM_TRANSFER, transfer, timeout=10)
    except PipeError:
        is_confirmed = False
    if not is_confirmed:
        raise RemoteError(api.NOT_CONFIRMED, "the transfer was not confirmed")


def create_server(token: str | None = None) -> Server:
    """Return a server with no accounts. `token` defaults to `$LEDGER_TOKEN`."""
    if not (token := token or os.environ.get("LEDGER_TOKEN")):
        raise ValueError("set LEDGER_TOKEN to the token that clients must send")
    ledger = Ledger()
    # Unordered, so that requests which share a connection do not wait for each other.
    server = Server(order="none", interceptors=[create_authenticator(token)])

    @server.method(api.GET_BALANCE)
    async def get_balance(account: str, request: Request) -> api.Balance:
        """Return an account's balance."""
        return ledger.get_balance(account)

    # The keys keep other transfers from spending the balance during the confirmation.
    @server.method(api.TRANSFER, order_keys=lambda each: (each.source, each.destination))
    async def transfer_funds(transfer: api.Transfer, request: Request) -> api.Balance:
        """Move an amount between two accounts, and return the source's balance."""
        source, _ = map(ledger.get_balance, (transfer.source, transfer.destination))
        if source.amount < transfer.amount:
            details = {"balance": source.amount}
            raise RemoteError(api.INSUFFICIENT_FUNDS, "insufficient funds", details)
        if transfer.amount >= api.CONFIRMATION_THRESHOLD:
            await require_confirmation(transfer, request)
        ledger.add_entry(transfer.source, -transfer.amount)
        ledger.add_entry(transfer.destination, transfer.amount)
        return ledger.get_balance(transfer.source)

    @server.method(api.IMPORT_DEPOSITS)
    async def import_deposits(deposits: Values[api.Deposit], request: Request) -> int:
        """Apply all of the deposits or none, and return their count."""
        received: list[api.Deposit] = []
        async for deposit in deposits:  # This ends normally only if the upload is complete.
            if len(received) == api.MAX_IMPORT_SIZE:
                text = f"an import has at most {api.MAX_IMPORT_SIZE} deposits"
                raise RemoteError(ErrorCode.BAD_REQUEST, text)
            received.append(deposit)
        for deposit in received:
            ledger.add_entry(deposit.account, deposit.amount)
        return len(received)

    @server.method(api.LIST_ENTRIES)
    async def list_entries(account: str, request: Request) -> AsyncIterator[int]:
        """Stream the changes to an account's balance, oldest first."""
        ledger.get_balance(account)  # Raises for an unknown account.
        for amount in ledger.entries[account].copy():
            yield amount

    @server.method(api.GET_BALANCES)
    async def get_balances(accounts: Values[str], request: Request) -> AsyncIterator[api.Balance]:
        """Answer each account with its balance at that moment."""
        async for account in accounts:
            yield ledger.get_balance(account)

    return server
