"""Check outputs, and replace them safely."""
