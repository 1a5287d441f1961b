"""Many calls over many connections, on any backend."""
