"""The message types and options that pipeclient's benchmark client and server share."""

from functools import cache

ECHO, THREAD, KEYED, UNORDERED, HEADERS, TYPED = range(6)
NOTIFY, BYTE_COUNT, STREAM, PUSH = range(6, 10)
ACQUIRE, RELEASE, BARRIER, CPU_TIME = range(10, 14)
UPLOAD, ECHO_ITEMS, CPU_BOUND, PROCESS_ID, INSTRUCTION_COUNT = range(14, 19)
NAMED_ECHO = "benchmark.echo"
CPU_BOUND_ITERATIONS = 50_000  # a few milliseconds, so that the client uses little of the cores


def compute_checksum(seed):
    """Do the CPU-bound handler's work, in bytecode that holds the GIL."""
    for index in range(CPU_BOUND_ITERATIONS):
        seed = (seed * 31 + index) % 65_521
    return b"%d" % seed


def create_options(layout=False, limits=None):
    """Return options for both `connect` and `Server`: none, unless the row measures one."""
    import pipeclient

    options = {"limits": pipeclient.Limits(**limits)} if limits else {}
    if layout:
        from pipeclient.layouts import Id, Layout, Length, Type

        options["layout"] = Layout([Length(4, counts="body"), Id(4), Type(1)])
    return options


@cache
def get_record_class():
    import msgspec

    fields = [("id", int), ("name", str), ("tags", list[str]), ("data", bytes)]
    return msgspec.defstruct("Record", fields)


@cache
def get_typed_echo_method():
    from pipeclient.typed import Method

    return Method(TYPED, get_record_class(), get_record_class(), codec="msgpack")
