"""One connection in either role, as state machines that do no I/O."""
