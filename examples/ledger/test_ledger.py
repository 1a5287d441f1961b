"""The ledger, tested through a client, on both server backends."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import msgpack

from pipeclient import ErrorCode, RemoteError, blocking
from server_stub import Stub

from . import api
from .service import create_server

TOKEN = "test-token"
LARGE_TRANSFER = api.Transfer("a", "b", api.CONFIRMATION_THRESHOLD)


@pytest.fixture(params=["trio", "asyncio"])
def stub(request):
    with Stub(create_server(TOKEN), backend=request.param) as stub:
        yield stub


def open_client(stub, token=TOKEN, **options):
    return blocking.Client(stub.address, headers={"token": token}, **options)


@pytest.fixture
def client(stub):
    with open_client(stub) as client:
        deposits = [api.Deposit("a", LARGE_TRANSFER.amount), api.Deposit("b", 50)]
        assert client.invoke(api.IMPORT_DEPOSITS, deposits) == 2
        yield client


def get_amounts(client):
    return [balance.amount for balance in client.invoke_many(api.GET_BALANCE, ["a", "b"])]


def test_transfer_appears_in_balances_and_entries(client):
    assert client.invoke(api.TRANSFER, api.Transfer("b", "a", 20)) == api.Balance("b", 30)
    with client.invoke_stream(api.LIST_ENTRIES, "b") as entries:
        assert list(entries) == [50, -20]
    with client.invoke_stream(api.GET_BALANCES) as stream:
        stream.send("a")
        assert next(stream) == api.Balance("a", 100_020)
        stream.send("c")
        with pytest.raises(api.UnknownAccount):
            next(stream)


def test_overdraft_is_a_typed_error_with_the_balance(client):
    with pytest.raises(api.InsufficientFunds) as caught:
        client.invoke(api.TRANSFER, api.Transfer("b", "a", 51))
    assert caught.value.details == {"balance": 50}


def test_negative_amount_is_refused_by_its_field_name(client):
    with pytest.raises(RemoteError, match=r"BAD_REQUEST.*amount"):
        client.invoke(api.TRANSFER, api.Transfer("b", "a", -1))


@pytest.mark.parametrize(("method", "value"), [(api.GET_BALANCE, "a"), (api.IMPORT_DEPOSITS, [])])
def test_invalid_token_is_refused(stub, method, value):
    with open_client(stub, "invalid") as client, pytest.raises(RemoteError) as caught:
        client.invoke(method, value)
    assert caught.value.code == ErrorCode.UNAUTHORIZED


def test_interrupted_import_applies_nothing(client):
    def read_deposits():
        yield from [api.Deposit("b", 1)] * 1000
        raise OSError("the file is truncated")

    with pytest.raises(OSError, match="truncated"):
        client.invoke(api.IMPORT_DEPOSITS, read_deposits())
    assert get_amounts(client) == [100_000, 50]


@pytest.mark.parametrize("on_request", [None, lambda request: msgpack.encode(False)])
def test_large_transfer_needs_a_confirmation(stub, client, on_request):
    with open_client(stub, on_request=on_request) as sender, pytest.raises(api.NotConfirmed):
        sender.invoke(api.TRANSFER, LARGE_TRANSFER)
    assert get_amounts(client) == [100_000, 50]


def test_balance_cannot_be_spent_again_during_a_confirmation(stub, client):
    is_asked = threading.Event()

    def confirm_after_second_transfer(request):
        is_asked.set()
        stub.wait_for(2, api.TRANSFER)
        return msgpack.encode(True)

    with (
        open_client(stub, on_request=confirm_after_second_transfer) as sender,
        ThreadPoolExecutor() as executor,
    ):
        first = executor.submit(sender.invoke, api.TRANSFER, LARGE_TRANSFER)
        assert is_asked.wait(10)
        with pytest.raises(api.InsufficientFunds):
            client.invoke(api.TRANSFER, api.Transfer("a", "b", 1))
        assert first.result() == api.Balance("a", 0)
    assert get_amounts(client) == [0, 100_050]
