"""`python -m minidx`."""

from minidx.cli import main

if __name__ == "__main__":
    main()
