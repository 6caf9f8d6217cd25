"""The one step from a saved file's bytes to its text."""

import pytest

from stagein.decoding import NotText, decode, decode_head

TEXT = "{é\r\n語\rb\n\ufeff𝄞\r"


def in_chunks(content, size):
    return [content[at : at + size] for at in range(0, len(content), size)]


@pytest.mark.parametrize("size", [4, 5, 7, 99])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_the_text_is_the_same_however_it_is_saved_and_cut(encoding, bom, size):
    chunks = in_chunks((bom + TEXT).encode(encoding), size)
    assert "".join(decode(chunks)) == "{é\n語\nb\n\ufeff𝄞\n"
    assert "".join(decode(chunks, keep_cr=True)) == TEXT


def test_a_second_bom_goes_too():
    assert "".join(decode(["\ufeff{}".encode("utf-8-sig")])) == "{}"


@pytest.mark.parametrize("size", [4, 99])
def test_a_byte_that_is_no_text_is_counted_from_the_start_of_the_file(size):
    with pytest.raises(NotText) as raised:
        list(decode(in_chunks(b"\xef\xbb\xbfabcdef\xffg", size)))
    assert raised.value.offset == 9


def test_a_head_may_end_within_a_character():
    assert (
        decode_head("ab\r語".encode()[:-1]) == decode_head("ab\r語".encode("utf-16")[:-1]) == "ab\r"
    )
