"""The timeout that detects a hung test, and polling within it."""

import trio

#: Real seconds after which a wait counts as a hang.
TEST_TIMEOUT = 20


async def wait_until(condition):
    """Poll until `condition()` is true, for state that a thread or a socket changes."""
    with trio.fail_after(3 * TEST_TIMEOUT):
        while not condition():
            await trio.sleep(0.002)
