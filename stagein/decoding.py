"""From the bytes of a file that a person saved, such as a manifest, a list or a config, to text."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain


class NotText(ValueError):
    def __init__(self, encoding: str, offset: int) -> None:
        super().__init__(encoding, offset)
        self.encoding, self.offset = encoding, offset


def decode(chunks: Iterable[bytes], errors: str = "strict", keep_cr: bool = False) -> Iterator[str]:
    """The text of each chunk, with no BOM. The first chunk tells UTF-8 from UTF-16 and UTF-32.

    CRLF and CR become LF, unless `keep_cr`: in a list, a CR may be part of a file's name.
    """
    chunks = filter(None, chunks)
    head = next(chunks, b"")
    encoding, taken = json.detect_encoding(head), 0
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(encoding)(errors), translate=not keep_cr
    )
    for chunk in chain([head], chunks, [b""]):
        taken += len(chunk)
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            raise NotText(encoding, taken - len(error.object) + error.start) from None
        if text := text.lstrip("\ufeff") if taken == len(head) else text:  # editors add a second
            yield text


def decode_head(head: bytes) -> str:
    """As much as is text of a file's first bytes, which may end within a character."""
    return "".join(decode([head], "ignore", keep_cr=True))
