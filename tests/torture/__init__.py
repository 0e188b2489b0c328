"""The fault harness. docs/faults.md says what it injects and what it checks."""
