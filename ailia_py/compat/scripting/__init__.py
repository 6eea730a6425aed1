"""What stands behind a `Session` in an app's tests: scripts, traces and the map of model paths."""
