import os

from tests.support.trees import tree_of


def fill(root, files):
    """Bytes make a file, text a link, and None a folder."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir()
        elif isinstance(content, str):
            path.symlink_to(content)
        else:
            path.write_bytes(content)
    return root


def whole_tree(root):
    folders = {os.path.relpath(path, root) for path, _, _ in os.walk(root)}
    return tree_of(root), {name for name in folders if not name.startswith(".stagein")}
