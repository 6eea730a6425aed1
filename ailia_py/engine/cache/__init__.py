"""What sequences keep between steps: keys and values, and recurrent states."""

from .kv_cache import KVCache
from .paged import PagedCache
from .slots import CacheType, SlotCache

__all__ = ["CacheType", "KVCache", "PagedCache", "SlotCache"]
