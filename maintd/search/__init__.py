"""The online rebuild of search indexes, shared by the weekly job and the ladder."""
