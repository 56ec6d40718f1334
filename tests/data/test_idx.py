import gzip
import struct

import numpy as np
import pytest

import minidx as mx
from minidx.data import read_idx

BYTES_2_BY_3 = b"\0\0\x08\x02" + struct.pack(">2I", 2, 3) + bytes([1, 2, 3, 4, 5, 255])


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
@pytest.mark.parametrize("name", ["images", "images.gz"])
def test_the_content_decides_whether_it_is_gzipped(tmp_path, encode, name):
    (tmp_path / name).write_bytes(encode(BYTES_2_BY_3))
    array = read_idx(str(tmp_path / name))
    assert array.tolist() == [[1, 2, 3], [4, 5, 255]]
    assert array.dtype == np.uint8
    assert array.flags.writeable


@pytest.mark.parametrize(
    ("code", "letter"), [(0x09, "b"), (0x0B, "h"), (0x0C, "i"), (0x0D, "f"), (0x0E, "d")]
)
def test_every_element_type_comes_in_the_hosts_byte_order(tmp_path, code, letter):
    (tmp_path / "a").write_bytes(bytes([0, 0, code, 1]) + struct.pack(f">I2{letter}", 2, -3, 100))
    array = read_idx(tmp_path / "a")
    assert array.tolist() == [-3, 100]
    assert array.dtype == np.dtype(letter)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<html>404", "not an IDX file.*<htm"),
        (b"\0\0\x07\x01", "not an IDX file"),
        (BYTES_2_BY_3[:6], "truncated: its header"),
        (BYTES_2_BY_3[:-1], r"truncated: shape \(2, 3\) of uint8 needs 6 bytes, but 5"),
        (BYTES_2_BY_3 + b"\0", "has extra bytes after"),
        (b"\0\0\x0e\x03" + b"\xff" * 12, "truncated"),
        (b"\0\0\x0e\x04" + b"\xff" * 12 + b"\0" * 4, "no array has"),
        (gzip.compress(BYTES_2_BY_3)[:-9], "gzip"),
        (gzip.compress(BYTES_2_BY_3)[:-8] + b"\0" * 8, "gzip"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "labels").write_bytes(content)
    with pytest.raises(mx.DataError, match=f"labels.*{message}"):
        read_idx(tmp_path / "labels")


def test_a_missing_file(tmp_path):
    with pytest.raises(mx.DataError, match=r"can't read .*absent: No such file"):
        read_idx(tmp_path / "absent")
