"""Explaining a database to its operator: what is wrong around it, and where its bytes are."""
