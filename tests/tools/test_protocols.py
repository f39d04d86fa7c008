"""The split tool and the protocols' configs, on synthetic data in the real layouts."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import semidet
from semidet import UserError
from semidet.config.build_detector import _starts_from_coco
from semidet.config.train_config import load_config
from tests.support import TINY
from tests.tools.fakes import IDS, write_protocols
from tools.split_protocol import split_coco, split_voc

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkout")
    shutil.copytree(CONFIGS, root / "configs")
    write_protocols(root / "runs/data")
    return root


def write_split(root, *args, **kwargs):
    """Return the labeled image ids, after checking that no other image's labels were written."""
    directory = split_coco(root / "runs/data/coco", *args, **kwargs)
    labels = json.loads((directory / "labeled.json").read_text())
    labeled_ids = {image["id"] for image in labels["images"]}
    unlabeled_names = (directory / "unlabeled.txt").read_text().split()
    assert {box["image_id"] for box in labels["annotations"]} == labeled_ids
    assert {int(Path(name).stem) for name in unlabeled_names} == set(IDS) - labeled_ids
    return labeled_ids


def test_splits_are_deterministic_and_nested(root):
    small, large = write_split(root, 5), write_split(root, 10)
    assert (len(small), len(large)) == (5, 10)
    assert small == write_split(root, 5) != write_split(root, 5, seed=2)
    assert small < large


@pytest.mark.parametrize(
    "text",
    [
        "20\r\n50\r\n",
        "train2017/000000000020.jpg\n000000000050.jpg",
        "[20, 50]",
        '{"images": [{"id": 20}, {"id": 50}]}',
        '{"2.0": {"0": [8, 9], "1": [0, 3]}}',
    ],
)
def test_published_split_formats_are_parsed(root, tmp_path, text):
    (tmp_path / "list.txt").write_text(text)
    assert write_split(root, 2, published=tmp_path / "list.txt") == {20, 50}


@pytest.mark.parametrize(
    ("text", "message"),
    [("20\n55", "names '55'"), ("20\n30", "10% is 10"), ('{"1.0": {}}', "no list for 10%")],
)
def test_mismatched_published_split_is_rejected(root, tmp_path, text, message):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        write_split(root, 10, published=tmp_path / "list.txt")


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("coco-1", (1, 100, 3)), ("coco-5", (5, 96, 3)), ("coco-10", (10, 91, 3)), ("voc07-12", (3, 2, 2))],
)
def test_protocol_trains_without_coco_weights(root, name, sizes, tmp_path):
    if name.startswith("coco"):
        write_split(root, sizes[0])
    else:
        split_voc(root / "runs/data/VOCdevkit")
    file = root / f"configs/{name}.yaml"
    config = load_config(file, {})
    assert not _starts_from_coco(config)
    assert config.second_opinion == config.offline_labeler == "none"
    summary = semidet.check(
        config.labeled, config.unlabeled, config.val, config.images, out=tmp_path / "check"
    )
    assert tuple(summary[split]["images"] for split in ("labeled", "unlabeled", "val")) == sizes
    run = semidet.train(config=file, out=tmp_path / "run", steps=2, **TINY)
    assert run.summary["steps"] == 2
    assert yaml.safe_load((run.path / "config.yaml").read_text())["unlabeled_ratio"] == 4
