"""All that mirrors ailia LLM: the session and its statuses, `AiliaLLM`, the C API, the drop-in."""
