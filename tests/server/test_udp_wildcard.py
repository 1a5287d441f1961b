"""Wildcard UDP listeners, in a network namespace that has only loopback."""

import socket
import subprocess
import sys

import pytest

import pipeclient
import server_stub


def check_wildcard_listeners(backend):
    with server_stub.Stub(address="udp://[::]:0", backend=backend) as ipv6_stub:
        port = ipv6_stub.address.rpartition(":")[2]
        with server_stub.Stub(address=f"udp://0.0.0.0:{port}", backend=backend) as ipv4_stub:
            for host in ("127.0.0.1", "127.0.0.2", "[::1]"):
                with pipeclient.blocking.Client(f"udp://{host}:{port}", timeout=2) as client:
                    assert client.call(b"x").body == b"x"
    assert (len(ipv4_stub.requests), len(ipv6_stub.requests)) == (2, 1)


@pytest.mark.skipif(sys.platform != "linux" or not socket.has_ipv6, reason="needs Linux and IPv6")
def test_reply_comes_from_the_request_destination_and_families_are_separate(server_backend):
    prefix = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("cannot create a network namespace")
    command = [*prefix, sys.executable, __file__, server_backend]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert completed.returncode == 0, completed.stderr


if __name__ == "__main__":
    check_wildcard_listeners(sys.argv[1])
