import os
import re

import pytest

import semidet
from semidet.engine.run_directory import lock_output_directory
from semidet.utils.file_io import atomic_write
from semidet.utils.output_staging import stage_output


@pytest.mark.parametrize("name", ["out", "x" * 255, os.fsdecode(b"caf\xe9")], ids=["short", "long", "latin1"])
def test_a_file_appears_only_on_commit(tmp_path, name):
    with stage_output(tmp_path / name, "`out`", is_file=True) as staged:
        staged.staging_path.write_text("content")
        assert not staged.path.exists()
        staged.commit()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "content"}


@pytest.mark.parametrize("is_file", [False, True])
def test_a_second_command_is_rejected_and_uncommitted_output_is_deleted(tmp_path, is_file):
    with stage_output(tmp_path / "a/out", "`out`", is_file=is_file) as staged:
        staged.staging_path.touch()
        with pytest.raises(semidet.UserError, match="in use by another") as error:
            stage_output(staged.path, "`out`", is_file=is_file).__enter__()
        (lock_path,) = tmp_path.rglob("*.lock")
        assert str(lock_path) in str(error.value) and staged.staging_path.exists()
    assert not list(tmp_path.iterdir())


def test_every_command_respects_the_lock_of_a_run(tmp_path):
    with lock_output_directory(tmp_path):
        for command in (
            lambda: semidet.predict("model", "images", out=tmp_path),
            lambda: semidet.predict("model", "images", out=tmp_path / "p.json", draw=tmp_path),
            lambda: semidet.suggest("model", "images", count=1, out=tmp_path),
            lambda: semidet.export("model", format="torchvision", out=tmp_path),
            lambda: semidet.check("labels", out=tmp_path),
            lambda: semidet.train("labels", out=tmp_path),
        ):
            with pytest.raises(semidet.UserError, match=re.escape(str(tmp_path / ".lock"))):
                command()


def test_stale_staging_files_of_killed_command_are_deleted(tmp_path):
    (tmp_path / ".partial/output/labels").mkdir(parents=True)
    (tmp_path / ".lock").touch()
    with stage_output(tmp_path, "`out`") as staged:
        (staged.staging_path / "images").mkdir(parents=True)
        staged.commit()
    assert [path.name for path in tmp_path.iterdir()] == ["images"]


def test_a_rename_is_retried_while_the_file_is_open(tmp_path, monkeypatch):
    errors, replace = [PermissionError()] * 2, os.replace

    def replace_like_windows(source, destination):
        if errors:
            raise errors.pop()
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_like_windows)
    with atomic_write(tmp_path / "a") as file:
        file.write(b"content")
    assert (tmp_path / "a").read_text() == "content" and not errors
