"""ailia's three structs. The header is written from these fields."""

from ctypes import POINTER, Structure, c_char_p, c_ubyte, c_uint

__all__ = ["AILIALLMChatMessage", "AILIALLMMediaData", "AILIALLMMultimodalChatMessage"]


class AILIALLMChatMessage(Structure):
    """One turn. The role is system, user or assistant."""

    _fields_ = (("role", c_char_p), ("content", c_char_p))


class AILIALLMMediaData(Structure):
    """An "image" or "audio": a path, a file's bytes, or raw RGB with its width and height."""

    _fields_ = (
        ("media_type", c_char_p),
        ("file_path", c_char_p),
        ("data", POINTER(c_ubyte)),
        ("data_size", c_uint),
        ("width", c_uint),
        ("height", c_uint),
    )


class AILIALLMMultimodalChatMessage(Structure):
    """One turn, in which each <__media__> takes the next entry of media_data."""

    _fields_ = (
        ("role", c_char_p),
        ("content", c_char_p),
        ("media_data", POINTER(AILIALLMMediaData)),
        ("media_count", c_uint),
    )
