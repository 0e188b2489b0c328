"""`python -m maintd`, which is also how the daemon starts its long runs."""

from maintd.cli import main

main()
