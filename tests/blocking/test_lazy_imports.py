"""Modules that load at first use, where an import would fail or never end."""

import backends
import pytest
from scripts import posix_only, run_script

service = backends.service


@posix_only
@pytest.mark.parametrize("interface", ["blocking", "aio"])
def test_child_forked_during_the_first_use_can_create_a_client(service, interface):
    source = f"""
        import time
        Client, is_importing = pipeclient.{interface}.Client, threading.Event()

        class SlowFinder:
            def find_spec(self, name, *_):
                if name == "pipeclient.client.channel":
                    is_importing.set()
                    time.sleep(0.2)

        sys.meta_path.insert(0, SlowFinder())
        threading.Thread(target=Client, args=[ADDRESS]).start()
        is_importing.wait()
        if not os.fork():
            signal.alarm(20)
            Client(ADDRESS)
            os._exit(pipeclient.blocking.Client(ADDRESS).call(b"child").body != b"child")
        assert os.wait()[1] == 0
    """
    run_script(service, source)


@posix_only
def test_open_client_needs_no_free_descriptor(service):
    source = """
        import contextlib, os, resource, pipeclient
        with pipeclient.blocking.Client([ADDRESS]) as client:
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            with contextlib.suppress(OSError):
                while True:
                    os.dup(2)
            assert client.call_many([b"many"])[0].body == b"many"
            assert client.call_future(b"future").result().body == b"future"
            assert client.pick("key").call(b"picked").body == b"picked"
            with client.map([b"item"]) as pairs:
                assert [reply.body for _, reply in pairs] == [b"item"]
            with client.stream(b"1", type=COUNT) as items:
                assert [item.body for item in items] == [b"0"]
            with contextlib.suppress(pipeclient.RemoteError), client.open_stream():
                pass
    """
    run_script(service, source, prelude="")


def test_unused_client_is_closed_in_a_finalizer_at_shutdown(service):
    source = """
        import pipeclient

        class Owner:
            client = pipeclient.blocking.Client(ADDRESS)

            def __del__(self, expected_error=pipeclient.ClientClosed):
                assert self.client.statistics().in_flight == 0
                try:
                    self.client.notify(b"")
                except expected_error:
                    return
                raise AssertionError("notify did not raise")

        owner = Owner()
    """
    run_script(service, source, prelude="")


@posix_only
@pytest.mark.parametrize("interface", ["blocking", "aio"])
def test_first_client_with_no_free_descriptor_fails_to_connect(service, interface):
    source = f"""
        import contextlib, os, resource, pipeclient
        Client, descriptors = pipeclient.{interface}.Client, []
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                descriptors.append(os.dup(2))
        with contextlib.suppress(pipeclient.ConnectFailed):
            Client(ADDRESS)
            raise AssertionError("the constructor did not raise")
        for descriptor in descriptors:
            os.close(descriptor)
        Client(ADDRESS)
    """
    run_script(service, source, prelude="")
