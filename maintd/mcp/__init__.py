"""A Model Context Protocol server, through which an agent recalls what maintd pruned from its store."""
