"""The fields of tar headers and pax records. What is malformed raises BadHeader."""

import re
from functools import lru_cache

BLOCK = 512
MAX_HEADER_BYTES = 4 << 20  # all of one member's long names and pax records
ADLER_MODULUS = 65521
NANOSECONDS = 10**9
_CHECKSUM = slice(148, 156)
_OCTAL = re.compile(rb"\0? *([0-7]*) *(?:\0.*)?", re.DOTALL)
_STRICT_OCTAL = re.compile(rb" *([0-7]+)[ \0]*")
_TIME = re.compile(rb"(-?)(\d{1,20})(?:\.(\d*))?")
_USED_KEYS = (b"path", b"linkpath", b"size", b"mtime")
_SPARSE_PAIR_KEYS = (b"GNU.sparse.offset", b"GNU.sparse.numbytes")
_SPARSE_KEYS = tuple(
    b"GNU.sparse." + key for key in (b"name", b"size", b"realsize", b"major", b"minor", b"map")
)
_KEPT_KEYS = frozenset(_USED_KEYS + _SPARSE_KEYS)

Records = dict[bytes, bytes]


class BadHeader(Exception):
    """Its text completes "the tarball ..."."""


class CutShort(BadHeader):
    def __init__(self) -> None:
        super().__init__("is cut short")


def padded(size: int) -> int:
    return (size + BLOCK - 1) & -BLOCK


def number(field: bytes) -> int:
    """Octal, or GNU's base 256."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    if field[0] == 0xFF:
        return int.from_bytes(field, signed=True)
    if match := _OCTAL.fullmatch(field):
        return int(match[1] or b"0", 8)
    raise BadHeader("has a header with a malformed number")


@lru_cache(maxsize=256)
def header_time_ns(field: bytes) -> int:
    return number(field) * NANOSECONDS


def byte_count(field: bytes) -> int:
    if field.lstrip(b"01234567") == b"\0":  # spares most headers a call
        return int(field[:-1], 8)
    if (size := number(field)) < 0:
        raise BadHeader("has a header with a negative size")
    return size


def decimal(text: bytes) -> int:
    if not text.isdigit() or len(text) > 20:
        raise BadHeader("has a pax header with a malformed number")
    return int(text)


@lru_cache(maxsize=256)
def permissions(field: bytes) -> int:
    return number(field) & 0o7777


@lru_cache(maxsize=8192)
def expected_adler(checksum: bytes) -> int | None:
    """The low half of a sound header's Adler-32, which is its byte sum, taken at C speed."""
    if match := _STRICT_OCTAL.fullmatch(checksum):
        return (1 + int(match[1], 8) - sum(b" " * 8) + sum(checksum)) % ADLER_MODULUS
    return None


def has_checksum(block: bytes) -> bool:
    """The slow test, which also knows the signed sums of old tars."""
    match = _STRICT_OCTAL.fullmatch(block[_CHECKSUM])
    if len(block) != BLOCK or not match:
        return False
    summed = block[: _CHECKSUM.start] + b" " * 8 + block[_CHECKSUM.stop :]
    return int(match[1], 8) in (sum(summed), sum(memoryview(summed).cast("b")))


def time_ns(text: bytes) -> int:
    if match := _TIME.fullmatch(text):
        return int(match[1] + match[2] + (match[3] or b"")[:9].ljust(9, b"0"))
    try:  # Python writes a very small or large float with an exponent
        return int(float(text) * NANOSECONDS)
    except (ValueError, OverflowError):
        raise BadHeader("has a pax header with a malformed time") from None


def read_records(body: bytes, records: Records) -> None:
    """Adds the pax records that matter to `records`. Each is "LENGTH KEY=VALUE\\n"."""
    start, pairs = 0, []
    while start < len(body) and body[start]:
        space = body.find(b" ", start, start + 21)
        end = start + decimal(body[start:space] if space > 0 else b"")
        key, equals, value = body[space + 1 : end - 1].partition(b"=")
        if not equals or end <= space or body[end - 1 : end] != b"\n":
            raise BadHeader("has a malformed pax header")
        if key in _KEPT_KEYS:
            records[key] = value
        elif key in _SPARSE_PAIR_KEYS:
            pairs.append(value)
        start = end
    if pairs:  # sparse format 0.0 repeats two keys; 0.1 lists the same numbers
        records[b"GNU.sparse.map"] = b",".join(pairs)
