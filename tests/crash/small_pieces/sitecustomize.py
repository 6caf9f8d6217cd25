"""On the path of a crash trial's child processes, which must have its size of a piece."""

from stagein import model

model.PIECE_BYTES = 1 << 16
