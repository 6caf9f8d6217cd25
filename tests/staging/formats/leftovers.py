"""Format 1 left the files of other versions in the tree. No sync of today does."""

from stagein.destination.layout import Destination
from stagein.destination.receipt import rewriting_records
from stagein.destination.records import read_records


def leave_over(dest, *items):
    """Records these staged items as a sync of format 1 did once the source had dropped them."""
    destination = Destination(dest)
    with rewriting_records(destination, destination.records) as out:
        for record in read_records(destination.records, dest):
            (record.with_role("spare") if record.header.item in items else record).copy_to(out)
