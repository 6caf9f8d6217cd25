"""What a job, and a person who has lost an edit, would find."""

from tests.support.trees import tree_of

ENDINGS = (".json", ".jsonl", ".parquet", ".tar", ".jpg", ".md", ".html", ".txt", ".mds")


def found_by_a_job(dest):
    """All that a recursive search for the endings of data finds, folders and links included."""
    return {str(path.relative_to(dest)) for end in ENDINGS for path in dest.rglob(f"*{end}")}


def displaced_contents(dest):
    folder = dest / ".stagein/displaced"
    return sorted((folder / path).read_bytes() for path in tree_of(folder))
