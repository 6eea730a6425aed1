"""The tool loop: Python functions that a model may call."""
