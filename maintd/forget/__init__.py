"""Erasing one conversation from a database and from every copy. docs/forgetting.md has the steps."""
