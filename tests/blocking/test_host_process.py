"""The blocking client in code that Python runs implicitly, after a fork, and under gevent."""

import backends
import pytest
from scripts import posix_only, run_script, wait_for_records

from pipeclient.blocking import Client

service = backends.service


def test_the_client_logs_while_a_thread_that_holds_the_handlers_lock_calls(service):
    source = """
        import logging

        class ForwardingHandler(logging.Handler):
            def emit(self, record):
                client.notify(record.getMessage().encode(), type=RECORD)
                emitted.set()

        class FailingObserver(pipeclient.Observer):
            def request_started(self, request):
                if request.type == SEQUENCE:
                    raise LookupError

        handler, emitted = ForwardingHandler(), threading.Event()
        logging.getLogger().addHandler(handler)
        with pipeclient.blocking.Client(ADDRESS, observer=FailingObserver()) as client:
            with handler.lock:
                thread = threading.Thread(target=lambda: client.call(b"", type=SEQUENCE))
                thread.start()
                thread.join()
                assert client.call(b"ok").body == b"ok"
            emitted.wait()
    """
    run_script(service, source)
    assert service.recorded == [b"an observer failed"]


def test_finalizers_can_make_requests_while_the_clients_lock_is_held(service):
    source = """
        class Resource:
            def __del__(self):
                client.notify(b"released", type=RECORD)
                assert client.call(b"inner").body == b"inner"

        class CollectedBody:
            def __buffer__(self, flags):
                Resource()
                return memoryview(b"outer")

        with pipeclient.blocking.Client(ADDRESS) as client:
            assert client.call(CollectedBody()).body == b"outer"
            client.notify(CollectedBody())
    """
    run_script(service, source)
    assert service.recorded == [b"released"] * 2


def test_an_exit_hook_that_precedes_the_import_can_make_requests(service):
    source = """
        import atexit

        @atexit.register
        def send_messages():
            assert client.call(b"late").body == b"late"
            for _ in range(100):
                client.notify(bytes(100_000), type=RECORD)

        import pipeclient
        client = pipeclient.blocking.Client(ADDRESS)
        client.call(b"")
    """
    run_script(service, source, prelude="")
    assert len(wait_for_records(service, 100)) == 100


@posix_only
def test_a_forked_child_holds_no_socket_of_a_client_or_server(service):
    source = """
        import socket, server_stub

        def count_tcp_sockets():
            count = 0
            for descriptor in range(3, 100):
                try:
                    sock = socket.socket(fileno=descriptor)
                except OSError:
                    continue
                count += sock.family == socket.AF_INET
                sock.detach()
            return count

        with server_stub.Stub() as stub, pipeclient.blocking.Client(stub.address) as client:
            assert count_tcp_sockets() == 3
            if not os.fork():
                os._exit(count_tcp_sockets())
            assert os.wait()[1] == 0
            assert client.call(b"ok").body == b"ok"
    """
    run_script(service, source)


@pytest.mark.parametrize("first_import", ["", "from pipeclient.blocking import Client\n"])
def test_greenlets_share_a_client_under_gevent(service, first_import):
    source = """
        import gevent, pipeclient
        client, replies = pipeclient.blocking.Client(ADDRESS), []
        greenlets = [gevent.spawn(client.call, b"%d" % number) for number in range(20)]
        assert [int(each.get().body) for each in greenlets] == list(range(20))
        with gevent.Timeout(0.02, False):
            client.call(b"", type=HOLD)
        client.submit(b"twice", lambda reply: replies.append(client.call(reply.body).body))
        client.drain()
        assert replies == [b"twice"]
        for method in (client.call, client.notify):
            sleeper = gevent.spawn(gevent.sleep, 0.01)
            while not sleeper.dead:
                method(b"")
        client.notify(b"last", type=RECORD)
    """
    patch = "import warnings; warnings.simplefilter('ignore')\n"
    patch += "from gevent import monkey; monkey.patch_all()\n"
    run_script(service, source, prelude=first_import + patch)
    assert wait_for_records(service, 1) == [b"last"]


@pytest.mark.parametrize("source", ["hello", "addresses"])
def test_code_that_the_first_use_waits_for_can_notify(service, source):
    def get_value(name, value):
        if name == source:
            client.notify(b"connecting", type=backends.RECORD)
        return value

    client = Client(
        lambda: get_value("addresses", [service.address]),
        hello=lambda: get_value("hello", {}),
        connect_timeout=3,
    )
    with client:
        assert client.call(b"ok").body == b"ok"
    assert service.recorded == [b"connecting"]
