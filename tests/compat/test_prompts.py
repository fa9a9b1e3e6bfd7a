"""Prompts files that were joined, or that have a fault inside a line."""

import re

import pytest

from nemo_inference.compat.prompts import read_file
from nemo_inference.errors import StartupError


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_joined_files_may_each_have_a_byte_order_mark(tmp_path, encoding):
    (file := tmp_path / "in.jsonl").write_bytes(b"".join(it.encode(encoding) for it in ('"a"\r\n', "\r\n", '"b"')))
    assert list(read_file(str(file)).values()) == ["a", "b"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'"a"\n"b\tc"', "it is not one JSON value (control character"),
        (b'"a"\n"C:\\data"', "it is not one JSON value (invalid escape at column 5)"),
        (b'"a"\r"caf\xe9"', "it is not UTF-8"),
    ],
    ids=["tab", "backslash", "Latin-1"],
)
def test_a_bad_line_is_reported_with_its_cause(tmp_path, data, message):
    (file := tmp_path / "in.jsonl").write_bytes(data)
    with pytest.raises(StartupError, match=re.escape(f"line 2: {message}")):
        read_file(str(file))
