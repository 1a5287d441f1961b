"""The ledger's values, errors and methods. Amounts are in cents."""

from typing import Annotated

from msgspec import Meta, Struct

from pipeclient import RemoteError
from pipeclient.typed import BidiStreamMethod, ClientStreamMethod, Method, ServerStreamMethod

Account = Annotated[str, Meta(min_length=1, max_length=64)]
Amount = Annotated[int, Meta(gt=0, le=10**9)]

INSUFFICIENT_FUNDS, UNKNOWN_ACCOUNT, NOT_CONFIRMED = 1001, 1002, 1003
#: A transfer of at least this amount needs the client's answer to `CONFIRM_TRANSFER`.
CONFIRMATION_THRESHOLD = 100_000
MAX_IMPORT_SIZE = 100_000


class Deposit(Struct):
    account: Account
    amount: Amount


class Transfer(Struct):
    source: Account
    destination: Account
    amount: Amount


class Balance(Struct):
    account: str
    amount: int


class InsufficientFunds(RemoteError):
    """`details["balance"]` is what the source account holds."""


class UnknownAccount(RemoteError):
    """`details["account"]` has never had a deposit."""


class NotConfirmed(RemoteError):
    """The client declined a large transfer, or did not answer."""


ERRORS = {
    INSUFFICIENT_FUNDS: InsufficientFunds,
    UNKNOWN_ACCOUNT: UnknownAccount,
    NOT_CONFIRMED: NotConfirmed,
}

GET_BALANCE = Method("ledger.get_balance", Account, Balance, idempotent=True, errors=ERRORS)
TRANSFER = Method("ledger.transfer", Transfer, Balance, errors=ERRORS)
IMPORT_DEPOSITS = ClientStreamMethod("ledger.import_deposits", Deposit, int)
LIST_ENTRIES = ServerStreamMethod("ledger.list_entries", Account, int, errors=ERRORS)
GET_BALANCES = BidiStreamMethod("ledger.get_balances", Account, Balance, errors=ERRORS)
#: The server calls this one, and the client answers it in `on_request`.
CONFIRM_TRANSFER = Method("ledger.confirm_transfer", Transfer, bool)
