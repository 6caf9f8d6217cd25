"""What servers and checkouts hand out in place of data."""

import re

PEEK_BYTES = 512
_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype\s+html|html|head|body|meta)\b", re.IGNORECASE)


def name_impostor(content: bytes | memoryview) -> str | None:
    head = bytes(content[:PEEK_BYTES])
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer (`git lfs pull` fetches the real file)"
    if _HTML.match(head):
        return "an HTML page (perhaps a login page: check the URL and your credentials)"
    return None
