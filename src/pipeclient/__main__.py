"""`python -m pipeclient`: the same as the `pipeclient` command."""

from .cli import main

if __name__ == "__main__":
    main()
