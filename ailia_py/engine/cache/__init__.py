"""What sequences keep between steps: keys and values, and recurrent states."""

from .kv_cache import KVCache
from .paged import PagedCache
from .slots import SlotCache

__all__ = ["KVCache", "PagedCache", "SlotCache"]
