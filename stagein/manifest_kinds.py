"""What each kind of manifest can do. Other code asks `traits_of`, and never tests a kind's name.

The declarations lie below their readers, which are in manifests/, because a receipt keeps only the
name of its kind, and `audit` and `index` must know what that means with no manifest at hand.
"""

from typing import Literal, NamedTuple

from stagein.model import Kind


class Traits(NamedTuple):
    """The defaults are those of a manifest that names files, which may or may not be shards."""

    # What it says of the files.
    is_listing: bool = False  # it is what a folder held when it was read, and nobody published it
    is_list: bool = False  # it is a mere list, from which `stagein manifest` can make a manifest
    is_made_of_sums: bool = False  # it is the checksum lists that others only have beside them
    names_every_file: bool = False  # its folder has nothing else
    names_folders: bool = False  # its reader finds the files, beside it or one level up
    hashes_every_file: bool = False
    pins_content: bool = True  # other data would come with another `created`
    is_self_contained: bool = False  # the bytes of its file alone say what the items are

    # What it says of shards.
    states_shards: bool = False  # or else they are found among the files
    orders_shards: bool = False  # its items are shards, in the order of their samples
    numbers_samples: bool = False  # so the shards of a part cannot give their own catalog
    alters_shards: bool = False  # a staged shard may be decompressed or cut short

    # The loaders' indexes.
    own_index: str | None = None  # the name of its own file, if that is such an index
    top_index: str | None = None  # the one that `sync` always writes at the top of DEST
    folder_index: str | None = None  # and in each folder of shards
    asks_for_indexes: bool = False  # `sync` writes none unless `Manifest.wants_indexes`

    # The other files of its folder; see manifests/beside.py and manifests/unlisted.py.
    looks_beside: Literal["always", "unless named", "if the data is there", "never"] = "always"
    lists_beside: bool = True  # or else it only tries the usual names, which is quicker
    must_name: Literal["data", "tars", "other formats"] | None = None  # or else it is refused
    rank: int = 2  # in a folder that has several kinds, the highest is read

    @property
    def is_staged_too(self) -> bool:
        """Whether a folder that was staged by such a manifest has one itself."""
        return self.own_index is not None and self.own_index == self.top_index


_TRAITS: dict[Kind, Traits] = {
    "transfer": Traits(
        hashes_every_file=True,
        is_self_contained=True,
        asks_for_indexes=True,
        lists_beside=False,
    ),
    "mds": Traits(
        states_shards=True,
        orders_shards=True,
        alters_shards=True,
        own_index="index.json",
        top_index="index.json",
        must_name="other formats",
    ),
    "webdataset": Traits(
        states_shards=True,
        orders_shards=True,
        alters_shards=True,
        top_index="shardindex.json",
        folder_index="sizes.json",
        looks_beside="if the data is there",
    ),
    "datacomp": Traits(
        names_folders=True,
        states_shards=True,
        orders_shards=True,
        numbers_samples=True,
        lists_beside=False,
    ),
    "hub": Traits(names_every_file=True, hashes_every_file=True),
    "folder": Traits(is_listing=True, names_every_file=True, pins_content=False),
    "checksums": Traits(
        is_list=True,
        is_made_of_sums=True,
        is_self_contained=True,
        looks_beside="unless named",
        must_name="data",
        rank=1,
    ),
    "urls": Traits(is_list=True, pins_content=False, looks_beside="never"),
    "wids": Traits(
        is_list=True,
        pins_content=False,
        orders_shards=True,
        own_index="shardindex.json",
        must_name="tars",
        rank=0,
    ),
}


def traits_of(kind: Kind) -> Traits:
    """A kind that only a later release knows, as a receipt may name, has the defaults."""
    return _TRAITS.get(kind) or Traits()
