"""`python -m recall`, for where the `recall` command is not on the path, such as a notebook."""

from recall.cli import main

main()
