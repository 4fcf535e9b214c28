"""`python -m tunix_like` is the `tunix-like` command."""

from tunix_like.cli.main import main

if __name__ == "__main__":
    main()
