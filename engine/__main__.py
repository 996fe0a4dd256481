"""`python -m engine` is the `stagetune` command."""

from .commands.main import main

if __name__ == "__main__":
    main()
