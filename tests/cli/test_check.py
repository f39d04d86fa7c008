import json
from functools import partial

import pytest

from tests.data.samples import make_scene, make_scenes, write_labeled_images, write_video


@pytest.fixture
def check(tmp_path, command):
    return partial(command, "check", "--labeled", write_labeled_images(tmp_path, make_scenes(range(3))))


def test_json_is_alone_on_standard_output(tmp_path, check):
    video = write_video(tmp_path / "clip.avi", [make_scene(9)] * 10)
    status, stdout, stderr = check(
        "--unlabeled", video, "--unlabeled", tmp_path / "images", "--json", "video_fps=5"
    )
    counts = {"images": 3, "boxes": 3, "classes": {"cat": 3}}
    assert status == 0
    assert json.loads(stdout) == {
        "resolution": {
            "image_size": [224, 160],
            "model": "compact",
            "tile_overlap": 0.2,
            "tile_size": "none",
        },
        "read": counts,
        "labeled": counts,
        "val": {"images": 0, "boxes": 0, "classes": {}},
        "unlabeled": {"images": 8},
        "leaks": 0,
        "neighbors": 0,
        "repairs": {},
        "outcomes": {
            "images": {
                "total": 13,
                "train": 3,
                "validation": 0,
                "test": 0,
                "unlabeled": 5,
                "skipped": {"not sampled at video_fps=5": 5},
            },
            "other_files": {"total": 2, "read": 2, "skipped": {}},
        },
    }
    assert "Too few images to score on" in stderr


def test_text_output_has_tables_notes_and_the_contact_sheet(check):
    status, stdout, _ = check()
    assert status == 0
    assert all(text in stdout for text in ("boxes / images", "box width", "3 labeled images", "samples.png"))


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--val", "nowhere"], "--val is 'nowhere'"), (["videofps=1"], "'video_fps'")]
)
def test_user_error_prints_one_line_and_exits_with_2(check, arguments, message):
    status, stdout, stderr = check(*arguments)
    assert (status, stdout, len(stderr.splitlines())) == (2, "", 1)
    assert message in stderr
