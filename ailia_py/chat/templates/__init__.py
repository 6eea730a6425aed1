"""History to prompt: adapting messages, rendering, and the sandbox's limits."""
