"""Text files as editors save them."""

import codecs


def decode_text(data: bytes) -> str:
    """UTF-8 with or without a byte-order mark, or UTF-16 with one. Raises UnicodeError otherwise."""
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
