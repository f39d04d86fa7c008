import json
from pathlib import Path

import pytest

import semidet
from semidet.config.parsing import read_config_file
from semidet.deploy import read_header
from semidet.structures.records import ClassMapping
from tests.data.annotations.test_merging import OTHER_BOX, write_source
from tests.data.samples import BOX, write_scenes, write_voc
from tests.support import TINY


def test_second_round_merges_sources_and_keeps_the_class_mapping(command, tmp_path, monkeypatch):
    def run_command(*arguments):
        status, stdout, stderr = command(*arguments)
        assert status == 0, stderr
        return stdout

    def write_labels(directory, seeds, class_name, **options):
        objects = [(class_name, BOX), ("DontCare", OTHER_BOX)]
        return write_source(tmp_path / directory, {f"{seed}.png": objects for seed in seeds}, **options)

    monkeypatch.chdir(tmp_path)
    first = write_labels("first", range(3), "van")
    val = write_labels("val", range(3, 5), "truck", write_labels=write_voc)
    write_scenes(tmp_path / "frames", [f"frame{index}.png" for index in range(3)], first_seed=10)
    options = ["--val", val, "--steps", 1, "looks=0", *(f"{key}={value}" for key, value in TINY.items())]
    mapping = ClassMapping({"van": "car", "truck": "car"}, ("DontCare",))

    settings = ["class_map={van: car, truck: car}", "ignore_classes=DontCare"]
    run_command("train", "--labeled", first, "--out", "a", *options, *settings)
    assert read_config_file(tmp_path / "a/config.yaml")["labeled"] == str(first)
    run_command("suggest", "--model", "a", "frames", "--count", 2, "--out", "second", "--format", "labelme")
    assert "Marked 2 images as reviewed." in run_command("mark-reviewed", "second")
    run_command(
        "train", "--labeled", first, "--labeled", "second", "--start-from", "a", "--out", "b", *options
    )

    header = read_header(tmp_path / "b")
    assert (header.classes.names, header.classes.mapping, len(header.lineage)) == (("car",), mapping, 5)
    expected_ap = json.loads((tmp_path / "b/summary.json").read_text())["val"]["per_class"]
    assert semidet.evaluate(val, model="b")["per_class"] == expected_ap
    semidet.predict("b", tmp_path / "val/images", out="b.json", threshold=0)
    assert semidet.evaluate(val, detections="b.json")["per_class"] == pytest.approx(expected_ap, abs=1e-3)
    assert "'DontCare'" in command("eval", "--data", val, "--model", "b", "ignore_classes=[]")[2]
    # Both of the run's sources count as labeled, which leaves one frame.
    (frame,) = semidet.suggest("b", "frames", count=3, out="third").frames
    assert not (tmp_path / "second/images" / Path(frame.source).name).exists()
