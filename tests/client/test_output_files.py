"""A file is written whole or not at all, and never over anything that its owner would miss."""

import errno
import os
import pickle
import stat
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lossd_client import InvalidError
from lossd_client.output_files import output_file
from lossd_client.weight_files import read_weights, write_weights


def write(path, text="ours: new", **options):
    with output_file(path, is_ours=lambda old: old.read_text().startswith("ours"), **options) as draft:
        draft.write_text(text)


@pytest.mark.parametrize(("old", "force"), [("ours: old", False), ("", False), ("theirs", True)])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_and_the_link_to_it(tmp_path, old, force, mode):
    file, link = tmp_path / "file", tmp_path / "link"
    file.write_text(old)
    file.chmod(mode)
    link.symlink_to(file)
    write(link, force=force)
    assert (file.read_text(), stat.S_IMODE(file.stat().st_mode), link.is_symlink()) == ("ours: new", mode, True)
    assert sorted(tmp_path.iterdir()) == [file, link]


@pytest.mark.parametrize("old", [b"theirs", b"\xff\xfe not text"])
def test_another_file_is_refused(tmp_path, old):
    (file := tmp_path / "file").write_bytes(old)
    with pytest.raises(InvalidError, match="--force"):
        write(file)
    assert file.read_bytes() == old


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_not_even_force_replaces_an_input(tmp_path, link):
    (file := tmp_path / "file").write_text("ours: old")
    getattr(tmp_path / "link", link)(file)
    for output, source in [("link", "file"), ("file", "link"), ("new", "new")]:
        with pytest.raises(InvalidError, match="already an input"):
            write(tmp_path / output, inputs=[tmp_path / source], force=True)
    assert file.read_text() == "ours: old"


def test_a_full_disk_leaves_the_old_file_and_names_it(tmp_path):
    (file := tmp_path / "file").write_text("old")
    with pytest.raises(OSError) as caught, output_file(file, is_ours=bool) as draft:
        draft.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (caught.value.filename, file.read_text(), list(tmp_path.iterdir())) == (str(file), "old", [file])


def test_a_file_that_appears_during_the_work_survives(tmp_path):
    file = tmp_path / "file"
    with pytest.raises(InvalidError), output_file(file, is_ours=lambda _: False) as draft:
        draft.write_text("ours")
        file.write_text("theirs")
    assert file.read_text() == "theirs"


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(pipe)
        assert (reader.read(), pipe.is_fifo()) == ("ours: new", True)


def test_standard_output_that_is_appended_to_a_file_keeps_its_past(tmp_path):
    (log := tmp_path / "log").write_text("past\n")
    program = "from lossd_client.output_files import *\nprint('a')\n"
    program += "with output_file('/dev/stdout', is_ours=bool) as draft: draft.write_text('b')\nprint('c')"
    with log.open("a") as appended:
        subprocess.run([sys.executable, "-c", program], stdout=appended, check=True)
    assert log.read_text() == "past\na\nbc\n"


@pytest.mark.parametrize(
    ("name", "save", "load"),
    [
        ("w.safetensors", save_file, load_file),
        ("w.pkl", lambda arrays, path: path.write_bytes(pickle.dumps(arrays)), lambda p: pickle.loads(p.read_bytes())),
    ],
)
def test_saved_weights_replace_only_saved_weights(tmp_path, name, save, load):
    save({"w": np.zeros(1)}, path := tmp_path / name)
    with pytest.raises(InvalidError, match="force=True"):
        write_weights({"w": np.ones(1)}, path)
    write_weights({"w": np.ones(1)}, path, force=True)
    write_weights({"w": np.full(1, 2.0)}, path)
    assert load(path) == read_weights(path) == {"w": 2}
