"""Files in, tensors and metadata out.

PYTEST_DONT_REWRITE, or pytest warns when a package that brings a plugin is already imported.
"""

from .moved import keep_old_paths

keep_old_paths(
    __name__,
    {
        "audio": "media.audio",
        "gguf_file": "gguf.file",
        "gguf_header": "gguf.header",
        "images": "media.images",
        "media_content": "media.content",
        "model_folder": "hub.model_folder",
        "mp3": "media.mp3",
        "radiance": "media.radiance",
        "softimage": "media.softimage",
        "sources": "hub.sources",
    },
)
