"""Routine work, one file each."""
