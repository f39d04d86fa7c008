import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from semidet import UserError
from semidet.data import load_validation_records
from semidet.data.lineage.lineage import Lineage
from semidet.deploy import SavedModel, get_model_name, load_model, model_file, save_model
from semidet.modeling import build_adapter
from semidet.structures.detections import Thresholds
from semidet.structures.records import Classes
from tests.data.samples import make_scene, make_scenes, write_labeled_images
from tests.support import SPEC, build_tiny_detector

EXAMPLE_DIRECTORY = Path(__file__).parent / "saved"
CLASSES = Classes(("cat", "chien é", "<b>"), (7, "x", 0))


def make_saved_model(**overrides):
    return SavedModel(build_tiny_detector(**overrides).eval(), SPEC.model_copy(update=overrides), CLASSES)


def test_settings_outside_the_state_dict_round_trip(tmp_path):
    model = make_saved_model(norm_eps=0.1, mean=(0.1, 0.2, 0.3), min_size=48)
    images = [torch.rand(3, 70, 90)]
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path)
    assert (loaded.spec, loaded.classes) == (model.spec, CLASSES)
    assert_close(loaded.detector(images), model.detector(images), atol=0, rtol=0)


def test_lineage_and_threshold_are_saved_and_survive_higher_caps(tmp_path):
    lineage = Lineage.from_records(
        load_validation_records(write_labeled_images(tmp_path, make_scenes([0, 1])))
    ).with_external_sources("é")
    thresholds = Thresholds(0.25, {CLASSES.names[0]: 0.1})
    save_model(replace(make_saved_model(), lineage=lineage, thresholds=thresholds), tmp_path / "m")
    loaded = load_model(tmp_path / "m").with_max_detections(300)
    assert (loaded.lineage, loaded.thresholds, loaded.spec.max_detections) == (lineage, thresholds, 300)


def test_model_name_is_never_a_path(tmp_path):
    sources = ("run", "run/model.safetensors", "run/best.safetensors")
    assert [get_model_name(tmp_path / source) for source in sources] == ["run", "run", "best.safetensors"]


@pytest.mark.parametrize("version", range(1, model_file.FORMAT_VERSION + 1))
def test_lineage_of_every_format_version_finds_its_images(tmp_path, version):
    copies = load_validation_records(
        write_labeled_images(tmp_path, {f"{seed}.jpg": make_scene(seed) for seed in range(3)})
    )
    assert load_model(EXAMPLE_DIRECTORY / f"v{version}.safetensors").lineage.find_images(copies) == {
        0: (),
        1: ("teacher",),
    }


@pytest.mark.parametrize("version", range(1, model_file.FORMAT_VERSION + 1))
def test_model_of_every_format_version_reproduces_its_detections(version):
    model = load_model(EXAMPLE_DIRECTORY / f"v{version}.safetensors")
    expected = json.loads((EXAMPLE_DIRECTORY / f"v{version}.json").read_text())
    (detections,) = build_adapter(model.detector).detect(
        [torch.linspace(0, 900, 3 * 64 * 96).view(3, 64, 96) % 1]
    )
    assert model.classes == CLASSES
    assert_close(
        {key: values[:3] for key, values in detections.items()},
        {key: torch.tensor(values) for key, values in expected.items()},
        atol=1e-2,
        rtol=0,
    )


def test_newer_format_version_is_rejected(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", 99)
        save_model(make_saved_model(), tmp_path / "m")
    with pytest.raises(UserError, match="version 99"):
        load_model(tmp_path / "m")


def test_missing_truncated_and_external_files_are_rejected(tmp_path):
    (tmp_path / "truncated").write_bytes((EXAMPLE_DIRECTORY / "v1.safetensors").read_bytes()[:-9])
    save_file({"weight": torch.zeros(1)}, tmp_path / "external")
    for name, message in (
        ("none", "no model at"),
        ("truncated", "corrupt"),
        ("external", "not saved by semidet"),
    ):
        with pytest.raises(UserError, match=message):
            load_model(tmp_path / name)


@pytest.mark.parametrize("change", [{"lineage": ...}, {"score_threshold": ...}, {"score_threshold": 50}])
def test_header_without_lineage_or_valid_threshold_is_corrupt(tmp_path, change):
    with safe_open(EXAMPLE_DIRECTORY / "v1.safetensors", "pt") as file:
        header = json.loads(file.metadata()["semidet"]) | change
    text = json.dumps({key: value for key, value in header.items() if value is not ...})
    save_file(load_file(EXAMPLE_DIRECTORY / "v1.safetensors"), tmp_path / "m", {"semidet": text})
    with pytest.raises(UserError, match=f"corrupt.*{next(iter(change))}"):
        load_model(tmp_path / "m")
