"""Frame encoding and decoding, with no I/O, clock or event loop."""
