"""`python -m clew.service.cli` is the `clew` command."""

from .main import main

if __name__ == "__main__":
    main()
