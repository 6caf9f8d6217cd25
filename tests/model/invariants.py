"""What must hold of DEST. Each function yields what is wrong, in words."""

from tests.model.folders import collide, files_in, matches, names_in
from tests.model.formats import is_index, shards_in

DATA_ENDINGS = (".json", ".jsonl", ".parquet", ".tar", ".gz", ".jpg", ".txt", ".mds", ".md")


def tree_is_the_version(version, tree, mishaps, source_files):
    """Whenever `check` passes. `source_files` are those that lie in DEST."""
    for path, wanted in version.files.items():
        found = tree.get(path)
        if version.is_right(path, found) or mishaps.is_unseen_rot(found, of=wanted):
            continue
        is_a_users = found is None or found in mishaps.altered or path in source_files
        if not (is_a_users and matches(path, version.mutable)):
            yield f"{path} is missing" if found is None else f"{path} has wrong bytes"
    for path in sorted(tree.keys() - version.files.keys() - source_files):
        if tree[path] in mishaps.own:
            continue
        if not is_index(path) or tree[path] in mishaps.rotten:
            yield f"{path} is no part of the version"
        elif unknown := shards_in(path, tree[path]) - version.files.keys():
            yield f"{path} lists {unknown}"


def search_finds_only_the_tree(version, tree, folder):
    """Whenever `check` passes. A search finds folders too, and looks into `.stagein`."""
    paths = tree.keys() | version.files.keys()
    for name in names_in(folder):
        if name.endswith(DATA_ENDINGS) and not any(collide(name, path) for path in paths):
            yield f"a search for data also finds {name}"


def nothing_of_a_users_is_gone(tree, mishaps):
    displaced = files_in(mishaps.folder / ".stagein" / "displaced")
    for content in mishaps.own - {*tree.values(), *displaced.values()}:
        yield f"a user's file or edit of {len(content)} bytes is gone"


def moved_files_are_named(before, tree, mishaps, displaced):
    for path, content in before.items() - tree.items():
        if content in mishaps.own and not any(collide(path, name) for name in displaced):
            yield f"a user's {path} has left the tree, and is not named as displaced"


def hold_is_respected(version, before, tree):
    """Damage may be mended, and the rest may be added to a first part."""
    for path in {path for path, _ in before.items() ^ tree.items()}:
        was_damaged = path in version.files and not version.is_right(path, before.get(path))
        if not (was_damaged or (version.is_first and path not in before)):
            yield f"{path} has changed under a hold"


def audit_is_right(state, tree, problems, invisible):
    """`invisible` are the wrong contents that an audit of this kind cannot tell."""
    version = state.staged
    for path in version.files.keys() - set(problems):
        is_excused = matches(path, version.mutable) or tree.get(path) in invisible
        if not (is_excused or version.is_right(path, tree.get(path))):
            yield f"the audit has missed {path}"
    if problems and not state.is_disturbed:
        yield f"the audit finds fault with {problems}"
