"""Which node a node follows. Nodes are ranked by when they came, and each follows an earlier one.

A node's upload is shared among its children. With equal links, a second child halves the rate of
all that follow, while a longer chain delays its end only by a piece for each node. So the nodes
form a chain, and branch only where its delay would pass half the time of one download.
"""

from stagein.model import PIECE_BYTES

BRANCHES = 2


def parent_rank(rank: int, size: int) -> int | None:
    """The parent of the node with `rank` others before it. None for the one at the origin."""
    chain = size // (2 * PIECE_BYTES)
    if rank <= chain:
        return rank - 1 if rank else None
    return chain + (rank - chain - 1) // BRANCHES
