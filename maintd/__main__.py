"""`python -m maintd`."""

from maintd.cli import main

main()
