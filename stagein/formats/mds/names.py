"""The names of an MDS set's files."""

import re

from stagein.formats.names import name_of

MDS_INDEX = "index.json"
MDS_CODECS = ("zstd", "gz", "bz2", "br", "snappy")
_CODEC = rf"(?:\.({'|'.join(MDS_CODECS)}))?"
MDS_NAME = re.compile(rf"(.+\.mds){_CODEC}", re.DOTALL)
_TEXT_SHARD_NAME = re.compile(rf"shard\.\d+\.(json|csv|tsv|xsv)(\.meta)?{_CODEC}")


def is_mds_file(path: str) -> bool:
    """Whether it has the name of an MDS shard in any format or form, or of its offsets."""
    name = name_of(path)
    return bool((".mds" in name and MDS_NAME.fullmatch(name)) or _TEXT_SHARD_NAME.fullmatch(name))


def forms_of(path: str) -> list[str]:
    """The paths that a shard may have: the raw one, and then each compressed one."""
    raw = MDS_NAME.sub(r"\1", path)
    return [raw, *(f"{raw}.{codec}" for codec in sorted(MDS_CODECS))]
