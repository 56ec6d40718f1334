import os
import stat

import pytest

from minidx.files import write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="links, modes and pipes are POSIX's")


def test_a_link_is_followed_and_the_mode_kept(tmp_path):
    target, link = tmp_path / ("n" * 250), tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"new", 0o600)
    assert len(os.listdir(tmp_path)) == 2


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(tmp_path / "pipe", b"through")
        assert reader.read() == b"through"


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(IsADirectoryError):
        write_atomically(tmp_path, b"")
