"""Hermes Agent: its sessions, search indexes, lock files and transcripts."""
