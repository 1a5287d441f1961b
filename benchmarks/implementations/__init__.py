"""Each library's `serve`, which yields an address, and `connect`, which yields an `Adapter`."""
