"""One connection's I/O, for both ends. It knows nothing of requests or handlers."""
