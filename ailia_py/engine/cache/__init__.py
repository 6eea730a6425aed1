"""What sequences keep between steps: keys and values, and recurrent states."""

from .kv_cache import KVCache

__all__ = ["KVCache"]
