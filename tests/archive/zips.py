"""Small zips, and the zip reader as a target for fuzzing."""

import io
import stat
import warnings
import zipfile

from stagein.archive.zip import ZipStream, read_directory

METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


def entry(name, data=b"", mode=0o644, **fields):
    info = zipfile.ZipInfo(name, (2020, 2, 3, 4, 5, 6))
    info.external_attr = mode << 16
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def link(name, target):
    return entry(name, target.encode(), stat.S_IFLNK | 0o777)


def zip_of(*entries, edit=lambda members: None):
    """`edit` may change the list of members before it is written as the central directory."""
    out = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(out, "w") as archive:
        for info, data in entries:
            archive.writestr(info, data)
        edit(archive.filelist)
    return out.getvalue()


def read_zip(data):
    directory = read_directory(lambda at, size: data[at : at + size], len(data), "fuzzed")
    stream = ZipStream(iter([data[:70], data[70:]]), "fuzzed", directory)
    for member in stream:
        for _ in stream.data() if member.kind == "file" else ():
            pass
    assert stream.ends_in_its_directory()


def zip_seeds():
    for method in METHODS:
        times = b"UT\x05\x00\x01\x00\x00\x00\x60"
        yield zip_of(entry("é/a", b"abc" * 9, compress_type=method, extra=times), link("b", "é"))
