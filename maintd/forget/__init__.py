"""Erasing a conversation or a secret from the database and from every copy. docs/retention.md says what it reaches."""
