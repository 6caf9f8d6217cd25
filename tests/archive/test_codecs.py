import bz2
import gzip
import lzma
import random

import brotli
import cramjam
import pytest
import zstandard

from stagein.archive.codecs import CODECS, OUTPUT_BYTES, decompress, sniff
from stagein.errors import DataError
from tests.archive.tars import chunked, member, tar_of

COMPRESS = {
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
    "gz": lambda data: gzip.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "bz2": bz2.compress,
    "br": lambda data: brotli.compress(data, quality=2),
    "snappy": lambda data: bytes(cramjam.snappy.compress_raw(data)),
}
WITH_FRAMES = ["zstd", "gz", "xz", "bz2"]
TEXT = b"".join(b"%d," % (number * number) for number in range(100))
NOISE = random.Random(1).randbytes(300_000)


def decoded(data, codec, size=777):
    return b"".join(map(bytes, decompress(chunked(data, size), codec, "shard")))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    "data", [b"", NOISE + bytes(3 * OUTPUT_BYTES), bytes(OUTPUT_BYTES)], ids=len
)
def test_data_comes_back_however_it_is_cut_into_chunks(codec, data):
    packed = COMPRESS[codec](data)
    assert decoded(packed, codec, 61) == decoded(packed, codec, 1 << 20) == data


@pytest.mark.parametrize("codec", CODECS)
def test_a_bomb_comes_in_small_chunks(codec):
    sizes = list(map(len, decompress(iter([COMPRESS[codec](bytes(20 << 20))]), codec, "bomb")))
    assert sum(sizes) == 20 << 20
    assert max(sizes) <= 2 * OUTPUT_BYTES


@pytest.mark.parametrize("codec", CODECS)
def test_every_cut_and_trailing_garbage_are_caught(codec):
    packed = COMPRESS[codec](TEXT)
    for broken in [*(packed[:size] for size in range(len(packed))), packed + b"garbage"]:
        for size in (len(packed), 4096):
            with pytest.raises(DataError, match=f"shard: its {codec} stream"):
                decoded(broken, codec, size)


@pytest.mark.parametrize("codec", WITH_FRAMES)
def test_frames_end_to_end_are_all_read_and_checked(codec):
    packed = COMPRESS[codec](TEXT) + COMPRESS[codec](b"") + COMPRESS[codec](NOISE[:999])
    assert decoded(packed, codec, 1) == decoded(packed, codec, 9999) == TEXT + NOISE[:999]
    for broken in (packed[:-1], packed[:-500] + b"damage" + packed[-494:]):
        with pytest.raises(DataError, match="shard"):
            decoded(broken, codec)


def test_zero_padding_after_gzip_is_fine():
    assert decoded(gzip.compress(TEXT) + bytes(10240), "gz") == TEXT


def test_zstd_with_a_long_window_and_skippable_frames():
    parameters = zstandard.ZstdCompressionParameters(window_log=30, hash_log=10, chain_log=10)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    skippable = b"\x5e\x2a\x4d\x18\x03\0\0\0abc"
    packed = skippable + stream.compress(NOISE) + stream.flush() + skippable
    assert sniff(chunked(packed))[0] == "zstd"
    assert decoded(packed, "zstd") == NOISE


def test_snappy_does_not_believe_a_size_that_cannot_be():
    with pytest.raises(DataError, match="cut short"):
        decoded(b"\xff\xff\xff\xff\x0f\x00a", "snappy")


@pytest.mark.parametrize("codec", CODECS)
def test_an_error_of_the_source_is_not_called_damage(codec):
    def failing():
        yield COMPRESS[codec](TEXT)[:20]
        raise ConnectionResetError

    with pytest.raises(ConnectionResetError):
        list(decompress(failing(), codec, "shard"))


@pytest.mark.parametrize("codec", [None, *WITH_FRAMES])
@pytest.mark.parametrize("size", [1, 300, 99_999])
def test_the_codec_is_told_from_the_content(codec, size):
    archive = tar_of(member("BZh91AY&SY", TEXT), format=0)
    data = COMPRESS[codec](archive) if codec else archive
    found, chunks = sniff(chunked(data, size))
    assert (found, b"".join(map(bytes, chunks))) == (codec, data)
