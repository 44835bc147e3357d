"""`python -m berth`: the same as the `berth` command."""

from berth.cli import main

main()
