"""Listing the samples of a WebDataset tar. Worker processes import this, so it needs no pyarrow."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from stagein.archive import codecs, tar
from stagein.archive.headers import BLOCK, has_checksum
from stagein.errors import DataError
from stagein.formats.reading import WINDOW_BYTES, Buffer, mapped, release
from stagein.formats.shard import Misfit, damaged
from stagein.hashing import chunks_of
from stagein.paths import printable
from stagein.units import counted

# How much of a tar that nothing calls a shard is read to tell whether it is one.
_PROBE_FILES = 200
_PROBE_BYTES = 64 << 20
_NAME_FIELD_BYTES = 100
_RESERVED_FIELDS = ("__key__", "__url__")
_METADATA = re.compile(r"__[^/]*__($|/)")


@dataclass
class TarSamples:
    """Columns with a value for each sample, and columns with one for each of their members."""

    compressed: bool = False
    keys: list[str] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    first_members: list[int] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)
    offsets: list[int | None] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    usual_fields: list[str] = field(default_factory=list)  # those that half the samples have
    findings: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # files that are in no sample
    extended_names: list[str] = field(default_factory=list)  # not whole in their own header

    def layouts(self) -> list[tuple[str, ...]]:
        """Each sample's fields."""
        bounds = pairwise([*self.first_members, len(self.fields)])
        return [tuple(self.fields[first:last]) for first, last in bounds]


def split_name(name: str) -> tuple[str, str] | None:
    """A member's key and field as `webdataset` reads them, or None if that library skips it."""
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    if dot < 1 or (name[0] == "_" and _METADATA.match(name)):
        return None
    if dot == base or "\n" in name:
        # The library's pattern then takes in the folders above, which must have no dot either.
        reach = min(dot - 1, name.find("\n") if "\n" in name else dot)
        if "." in name[name.rfind("/", 0, reach) + 1 : dot]:
            return None
    return name[:dot], name[dot + 1 :].lower()


def list_samples(file: Path, path: str, stated: int | None) -> TarSamples:
    """Raises DataError if the tar is damaged, or has not the `stated` number of samples."""
    samples = TarSamples()
    try:
        doubt = _read(file, path, samples, probe=False)
    except DataError as error:
        if stated is None:
            raise
        whole = counted(len(samples.keys), "sample")
        raise DataError(
            f"{error} It has {whole} up to there; the manifest says {stated:,}."
        ) from None
    count, layouts = len(samples.keys), samples.layouts()
    if stated not in (None, count):
        cause = f"has {counted(count, 'sample')}, but the manifest says {stated:,}"
        raise damaged(path, f"{cause}; it {doubt}" if doubt else cause)
    samples.usual_fields = _usual_fields(layouts)
    if doubt:  # only the manifest's count, and a whole last sample, can show that nothing is lost
        if stated is None or (layouts and not set(samples.usual_fields) <= set(layouts[-1])):
            raise damaged(path, f"{doubt}, in or after sample {count:,}")
        samples.findings.append(doubt)
    _check_fields(samples, layouts, path)
    samples.findings += [*_repeats(samples, layouts), *_oddities(samples, layouts)]
    samples.findings += _unreadable_by_wids(samples, layouts)
    samples.findings = [printable(f"{path}: {finding}") for finding in samples.findings]
    return samples


def looks_like_shard(file: Path, path: str) -> bool:
    """Whether most of its first files form samples that have the same fields."""
    samples = TarSamples()
    try:
        _read(file, path, samples, probe=True)
        whole = samples.layouts()
    except DataError:  # it is judged by what came before the damage
        if not (whole := samples.layouts()[:-1]):
            is_tar = has_checksum(bytes(next(chunks_of(file, most=BLOCK), b"")))
            return not samples.skipped and (is_tar or bool(samples.fields))
    layouts = Counter(map(frozenset, whole))
    alike = max(layouts.values(), default=0)
    return len(samples.fields) > max(1, len(samples.skipped)) and 2 * alike > len(whole)


def _read(file: Path, path: str, samples: TarSamples, probe: bool) -> str:
    """Fills in `samples`. Returns any doubt about the tar's end."""
    with file.open("rb") as opened, mapped(opened) as raw:
        codec, _ = codecs.sniff(iter([raw[:BLOCK]]))
        samples.compressed = codec is not None
        chunks = codecs.decompress(chunks_of(file), codec, path) if codec else iter(())
        members = tar.TarStream(chunks, path, True) if codec else tar.scan(raw, path, True)
        end = _group(members, raw, samples, probe)
        if probe:
            return ""
        for _ in chunks:  # the stream's own checksum comes last
            pass
        if not members.saw_end or (not codec and len(raw) < end + len(tar.END_MARKER)):
            return f"has no end marker after byte {end:,}, so it seems cut short"
        if codec or (more := _first_data(raw, end)) is None:
            return ""
        if more >= end + len(tar.END_MARKER) and has_checksum(raw[more : more + BLOCK]):
            samples.findings.append(
                f"another tar starts at byte {more:,}, which loaders never read"
            )
            return ""
        return f"has zeros in place of a header at byte {end:,}, and more data at byte {more:,}"


def _group(members: tar.TarReader, raw: Buffer, samples: TarSamples, probe: bool) -> int:
    """Returns where the last member ends."""
    keys, ends, fields, skipped = samples.keys, samples.ends, samples.fields, samples.skipped
    shared: dict[str, str] = {}  # one object for each field's name
    key, end, next_release = None, 0, WINDOW_BYTES
    for name, kind, size, _, _, _, start, offset, end, sparse in members:
        if kind != "file":
            continue
        is_plain = len(name) <= _NAME_FIELD_BYTES and name.isascii()
        if not is_plain and not _is_in_header(name, raw[offset - BLOCK : offset]):
            samples.extended_names.append(name)
        if parts := split_name(name):
            if parts[0] != key:
                key = parts[0]
                keys.append(key)
                samples.starts.append(start)
                samples.first_members.append(len(fields))
                ends.append(end)
            else:
                ends[-1] = end
            fields.append(shared.setdefault(parts[1], parts[1]))
            samples.offsets.append(offset if sparse is None else None)
            samples.sizes.append(size)
        else:
            skipped.append(name)
        if end > next_release:
            release(raw)
            next_release = end + WINDOW_BYTES
        if probe and (len(fields) + len(skipped) >= _PROBE_FILES or end > _PROBE_BYTES):
            break
    return end


def _is_in_header(name: str, header: bytes) -> bool:
    """Whether the header's name field holds all of the name, in valid UTF-8."""
    return header[:_NAME_FIELD_BYTES].rstrip(b"\0") == name.encode(errors="backslashreplace")


def _first_data(raw: Buffer, start: int) -> int | None:
    """The first block from `start` on that is not all zeros."""
    for at in range(start, len(raw), WINDOW_BYTES):
        window = raw[at : at + WINDOW_BYTES]
        if rest := window.lstrip(b"\0"):
            return at + (len(window) - len(rest)) // BLOCK * BLOCK
    return None


def _usual_fields(layouts: list[tuple[str, ...]]) -> list[str]:
    holders: Counter[str] = Counter()
    for layout, count in Counter(layouts).items():
        holders.update(dict.fromkeys(layout, count))
    return sorted(name for name, count in holders.items() if 2 * count >= len(layouts))


def _check_fields(samples: TarSamples, layouts: list[tuple[str, ...]], path: str) -> None:
    for layout in dict.fromkeys(layouts):
        name, times = Counter((*_RESERVED_FIELDS, *layout)).most_common(1)[0]
        if times > 1:
            key = samples.keys[layouts.index(layout)]
            cause = f"has the field {name[:100]!r} twice in the sample {key[:200]!r}"
            raise damaged(path, f"{cause}, which stops webdataset", Misfit)


def _finding(examples: list[str], noun: str, what: str) -> list[str]:
    if not examples:
        return []
    return [f"{counted(len(examples), noun)}{what}, such as {examples[0][:200]!r}"]


def _repeats(samples: TarSamples, layouts: list[tuple[str, ...]]) -> list[str]:
    if len(set(samples.keys)) == len(layouts):
        return []
    seen: dict[str, set[str]] = {}
    split, duplicate = list[str](), list[str]()
    for key, layout in zip(samples.keys, layouts, strict=True):
        if key in seen:
            (split if seen[key].isdisjoint(layout) else duplicate).append(key)
        seen.setdefault(key, set()).update(layout)
    return [
        *_finding(duplicate, "duplicate key", ""),
        *_finding(split, "split sample", ", with members that are not adjacent and count apart"),
    ]


def _unreadable_by_wids(samples: TarSamples, layouts: list[tuple[str, ...]]) -> list[str]:
    """wids reads only a header's name field, drops repeated names, and skips no name with a dot."""
    if samples.compressed:  # it is in no index for wids
        return []
    names = samples.extended_names + [name for name in samples.skipped if "." in name]
    if len(set(samples.keys)) < len(layouts):
        pairs = zip(samples.keys, layouts, strict=True)
        counts = Counter(f"{key}.{name}" for key, layout in pairs for name in layout)
        names += [name for name, count in counts.items() if count > 1]
    advice = (
        ". It will find other samples than the index states. Use the webdataset loader, or write "
        "the shard with distinct ASCII names of up to 100 bytes and no other files"
    )
    return [text + advice for text in _finding(names, "name", " that wids misreads")]


def _oddities(samples: TarSamples, layouts: list[tuple[str, ...]]) -> list[str]:
    usual, kinds = set(samples.usual_fields), set(layouts)

    def keys_with(chosen: set[tuple[str, ...]]) -> list[str]:
        pairs = zip(samples.keys, layouts, strict=True) if chosen else ()
        return [key for key, layout in pairs if layout in chosen]

    def has_dotted_key(layout: tuple[str, ...]) -> bool:
        # seg.png beside jpg in most samples is a field; txt.gz is a compressed one.
        dotted = [name for name in layout if "." in name.removesuffix(".gz")]
        return len(dotted) == len(layout) or not usual.issuperset(dotted)

    findings = []
    for name in samples.usual_fields[:20]:
        lacking = keys_with({layout for layout in kinds if name not in layout})
        findings += _finding(lacking, "sample", f" with the field {name[:100]!r} missing")
    dotted = keys_with(set(filter(has_dotted_key, kinds)))
    hidden = [key for key in samples.keys if key[-1] == "/"]
    return [
        *findings,
        *_finding(dotted, "dotted key", ", which webdataset ends at the first dot"),
        *_finding(hidden, "sample", " made of hidden files like .DS_Store"),
        *_finding(samples.skipped, "file", " that webdataset skips"),
    ]
