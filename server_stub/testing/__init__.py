"""The test kit: `Stub`, and fault injection."""
