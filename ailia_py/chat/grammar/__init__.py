"""Schema to token mask."""
