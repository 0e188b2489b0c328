"""The fault harness. docs/internals/testing.md says what it injects and what it checks."""
