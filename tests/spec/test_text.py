"""Bytes become the text that was saved, in every encoding that specs and CSV files may have."""

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from harness.spec.text import decode

WITH_MARK = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
WITHOUT_MARK = ("utf-8", "utf-16-le", "utf-16-be")
CP1252 = bytes(range(1, 256)).decode("cp1252", "ignore")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


@seeded
@given(st.text(st.characters(codec="utf-8", min_codepoint=1)), st.booleans())
@example("€,gpt2\n", True)
@example("\x1b[32ma\x1b[0m,gpt2\n", True)
def test_unicode_reads_as_it_was_saved(rest, or_cp1252):
    text = f"i{rest}"
    saved = [f"\ufeff{text}".encode(encoding) for encoding in WITH_MARK]
    saved += [text.encode(encoding) for encoding in WITHOUT_MARK]
    assert {decode(data, or_cp1252=or_cp1252) for data in saved} == {text}


@seeded
@given(st.text(CP1252), st.sampled_from(CP1252[127:]))
@example("\x1b[32ma\x1b[0m,", "µ")
def test_cp1252_reads_only_where_it_is_allowed(rest, letter):
    text = f"id,source\n{rest}{letter}"
    data = text.encode("cp1252")
    assume(data.decode("utf-8", "ignore").encode() != data)  # or it is valid UTF-8, which wins
    assert decode(data, or_cp1252=True) == text
    with pytest.raises(UnicodeDecodeError):
        decode(data)


def test_utf16_that_is_cut_short_is_not_taken_for_cp1252():
    with pytest.raises(UnicodeDecodeError):
        decode("id,source\n".encode("utf-16")[:-1], or_cp1252=True)
