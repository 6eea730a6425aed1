"""`python -m ailia_py` is `ailia-py`."""

from ailia_py.cli import main

if __name__ == "__main__":
    main()
