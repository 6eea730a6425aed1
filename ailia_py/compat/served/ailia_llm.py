"""`import ailia_llm` under `ailia-py exec`, which puts this folder on `PYTHONPATH`."""

import sys

try:
    import ailia_py
except ModuleNotFoundError as error:
    error.add_note(f"Under `ailia-py exec`, install ailia-py for {sys.executable} too.")
    raise

del sys.modules[__name__]
ailia_py.install_drop_in()
