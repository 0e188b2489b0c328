"""Erasing one conversation, or one secret, from a database and from every copy."""
