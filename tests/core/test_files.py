"""Writing a file so that nobody finds half of it, and telling a full disk from other failures."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from helpers import bytes_in

from hyperquant.core.files import is_disk_full, remove_partial_files, write_whole, writing


def test_the_old_contents_stay_until_the_new_are_whole():
    Path("file").write_text("old")
    with writing(Path("file")) as partial:
        partial.write_text("new")
        assert Path("file").read_text() == "old"
    assert bytes_in(".") == {"file": b"new"}


def test_text_is_written_in_utf8():
    write_whole(Path("file"), "é ★")
    assert bytes_in(".") == {"file": "é ★".encode()}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_writer_that_fails_changes_nothing(error):
    def write_half():
        with writing(Path("file")) as partial:
            partial.write_text("ne")
            raise error

    Path("file").write_text("old")
    with pytest.raises(error):
        write_half()
    assert bytes_in(".") == {"file": b"old"}


def test_a_disk_that_says_late_that_it_is_full_changes_nothing(monkeypatch):
    def refuse(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("file").write_text("old")
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(OSError, match="No space"):
        write_whole(Path("file"), "new")
    assert bytes_in(".") == {"file": b"old"}


def test_two_writers_do_not_mix_and_the_last_to_finish_wins():
    with writing(Path("file")) as slow:
        slow.write_text("slow")
        write_whole(Path("file"), "quick")
        assert Path("file").read_text() == "quick"
    assert bytes_in(".") == {"file": b"slow"}


def test_what_a_killed_writer_left_is_removed():
    write_whole(Path("whole"), "kept")
    never_finished = writing(Path("half"))
    never_finished.__enter__().write_text("ha")
    assert len(bytes_in(".")) == 2
    remove_partial_files(Path())
    assert bytes_in(".") == {"whole": b"kept"}


@pytest.mark.parametrize("link", [None, "__cause__", "__context__"])
@pytest.mark.parametrize(
    ("code", "is_full"), [(errno.ENOSPC, True), (errno.EDQUOT, True), (errno.EFBIG, True), (errno.EIO, False)]
)
def test_a_full_disk_is_told_by_the_errors_number(code, is_full, link):
    error = OSError(code, "the same words")
    if link:
        wrapped, error = error, RuntimeError("a library's own error")
        setattr(error, link, wrapped)
    assert is_disk_full(error, Path()) == is_full


@pytest.mark.parametrize(("free", "is_full"), [(4096, True), (10**9, False)])
def test_an_error_without_a_number_is_judged_by_the_room_that_is_left(free, is_full, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert is_disk_full(RuntimeError("No space left on device"), Path()) == is_full
