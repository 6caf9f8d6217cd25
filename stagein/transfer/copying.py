"""The sink that writes an item as it is: in slices side by side, as far as its proof allows."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from stagein import machine
from stagein.destination.durable import opened
from stagein.model import PIECE_BYTES, FileEntry, Item
from stagein.peers.feed import Feed
from stagein.runtime.threads import parallel_map
from stagein.transfer.context import NotDone, OnProgress, TransferContext
from stagein.transfer.digests import BadParts
from stagein.transfer.passes import Pass, Workers
from stagein.transfer.pieces import piece_count
from stagein.transfer.reuse import offsets_of
from stagein.transfer.unordered import UnorderedWrite
from stagein.transfer.writer import FileWriter

_FEWEST_PIECES_IN_A_SLICE, _MOST_PIECES_IN_A_SLICE = 4, 64
_SLICES_FOR_A_CHILD = 2  # at once, so that its window stays full while one ends


class _Written(NamedTuple):
    hashes: dict[int, str]  # of whole pieces
    sha256: str | None = None


def copy(one: Pass, workers: Workers) -> FileEntry:
    item, log = one.item, one.log
    if one.local or not (one.proof.is_by_pieces_alone and log.is_file_untouched(item.size)):
        log.forget_proofs()
    with FileWriter(one.file, workers.context.space, item.size) as writer:
        if os.fstat(writer.descriptor).st_size > (item.size or 0):  # by a manifest since corrected
            os.ftruncate(writer.descriptor, item.size or 0)
        one.local.clone_into(one.file, writer.descriptor, item)
    sha256 = item.sha256
    if one.proof.is_by_pieces_alone:
        _by_pieces(one, workers)
    elif len(slices := _slices_of_parts(one, workers)) > 1:
        _by_parts(one, workers, slices)
    else:
        hashes, sha256 = workers.anywhere(partial(_write_in_order, slices[0]), one)
        log.hashes |= hashes
    written = os.stat(one.file)
    digests = sha256, log.piece_hashes(piece_count(written.st_size))
    return FileEntry(item.path, "file", written.st_size, written.st_mtime_ns, *digests)


def _by_pieces(one: Pass, workers: Workers) -> None:
    """Children take slices until one fails. What is left then is this process's."""
    size, log, has_failed = one.item.size or 0, one.log, False
    done = set(log.proven)

    def in_child(numbers: Sequence[int]) -> None:
        nonlocal has_failed
        if not has_failed:
            try:
                part = replace(one, log=log.only(numbers))
                log.hashes |= workers.in_child(partial(_write_unordered, numbers), part).hashes
                done.update(numbers)
            except NotDone:
                has_failed = True

    def advance_past(numbers: set[int]) -> None:
        workers.advance(sum(min(PIECE_BYTES, size - n * PIECE_BYTES) for n in numbers))

    def left() -> list[int]:
        return [number for number in range(piece_count(size)) if number not in done]

    advance_past(done)
    if workers.children and (width := _SLICES_FOR_A_CHILD * workers.children.width):
        list(parallel_map(in_child, _slices_of_pieces(left(), width), width))
    if has_failed:
        log.read()
        advance_past(log.proven - done)
        done |= log.proven
    workers.here(partial(_write_unordered, left()), one)


def _slices_of_pieces(numbers: Sequence[int], width: int) -> Iterator[Sequence[int]]:
    """They get shorter towards the end, so that all children end together."""
    start = 0
    while rest := len(numbers) - start:
        length = min(rest, _MOST_PIECES_IN_A_SLICE, max(_FEWEST_PIECES_IN_A_SLICE, rest // width))
        yield numbers[start : start + length]
        start += length


def _slices_of_parts(one: Pass, workers: Workers) -> list[range]:
    """Runs of parts to hash side by side. Peers pass on whole pieces in order, so they get one."""
    item, cuts, at = one.item, [0], 0
    shortest = _FEWEST_PIECES_IN_A_SLICE * PIECE_BYTES
    is_divisible = not (one.proof.whole or workers.feed.parents or workers.feed.relay)
    for part, offset in enumerate(offsets_of(item) if is_divisible else ()):
        if min(offset - at, (item.size or 0) - offset) >= shortest:
            cuts.append(part)
            at = offset
    return [range(*ends) for ends in pairwise([*cuts, len(item.objects)])]


def _by_parts(one: Pass, workers: Workers, slices: Sequence[range]) -> None:
    """A piece that two slices share is written in halves, and logged from the disk at the end."""
    offsets, log = [*offsets_of(one.item), one.item.size or 0], one.log
    shared = {
        offsets[parts.start] // PIECE_BYTES
        for parts in slices
        if offsets[parts.start] % PIECE_BYTES
    }

    def write(parts: range) -> BadParts | None:
        numbers = range(offsets[parts.start] // PIECE_BYTES, piece_count(offsets[parts.stop]))
        part = replace(one, log=log.only(n for n in numbers if n not in shared))
        try:
            log.hashes |= workers.anywhere(partial(_write_in_order, parts), part).hashes
        except BadParts as fault:
            return fault
        return None

    if faults := list(filter(None, parallel_map(write, slices, max(2, machine.cores())))):
        log.read()
        raise BadParts(" ".join(map(str, faults)), [p for fault in faults for p in fault.parts])
    with opened(one.file) as file:
        for number in shared:
            log.add(number, memoryview(os.pread(file, PIECE_BYTES, number * PIECE_BYTES)))


def _write_in_order(
    parts: range, one: Pass, feed: Feed, context: TransferContext, advance: OnProgress
) -> _Written:
    item, written = one.item, {}
    with (
        one.stream(feed, context, advance, parts) as stream,
        _writer(item, one.file, context) as writer,
    ):
        for piece in stream.pieces:
            start, offset = piece.segments[0].start, piece.number * PIECE_BYTES
            is_whole = not start and len(piece.data) == min(PIECE_BYTES, (item.size or 0) - offset)
            if piece.data[start:] and not piece.on_disk:
                writer.write_piece(offset + start, piece.data[start:])
            if piece.data and is_whole:
                if one.local.cloned or not piece.on_disk:
                    one.log.add(piece.number, piece.data)
                written[piece.number] = one.log.hashes[piece.number]
    return _Written(written, stream.digests.sha256)


def _write_unordered(
    numbers: Sequence[int], one: Pass, feed: Feed, context: TransferContext, advance: OnProgress
) -> _Written:
    with closing(one.reader(feed, context)) as reader:
        UnorderedWrite(reader, partial(_writer, one.item, one.file, context), advance).run(numbers)
    return _Written({number: one.log.hashes[number] for number in numbers})


def _writer(item: Item, file: str, context: TransferContext) -> FileWriter:
    """Of the file that `copy` has made. If that is gone, so are the pieces in it."""
    return FileWriter(file, context.space, 0, keep_cached=item.shard is not None, creates=False)
