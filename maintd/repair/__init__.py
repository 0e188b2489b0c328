"""The ladder and its rungs."""
