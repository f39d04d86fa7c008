import json
import re
import shutil
from unittest import mock

import numpy as np
import pytest

import semidet
from semidet import UserError
from semidet.cli.crossval import crossval as command
from semidet.data import load_validation_records
from semidet.deploy import load_model
from semidet.engine.run_directory import read_run
from semidet.experiments import cross_validation
from tests.api.trained_model import trained
from tests.experiments.interrupts import Killed
from tests.support import TINY

SHORT_RUN = TINY | {"steps": 3, "batch_size": 2, "looks": 0, "threshold": 0.1, "folds": 2}


@pytest.fixture(scope="module")
def sources(scenes):
    """The unlabeled images include the labeled ones."""
    unlabeled = [scenes["unlabeled"], scenes["images"] / "val"]
    return {"labeled": scenes["val"], "unlabeled": unlabeled, "images": scenes["images"]}


@pytest.fixture(scope="module")
def result(scenes, sources, tmp_path_factory):
    return semidet.crossval(
        **sources, **SHORT_RUN, start_from=trained(scenes), out=tmp_path_factory.mktemp("result")
    )


def find_unseen_images(model, sources):
    labels = load_validation_records(sources["labeled"], sources["images"])
    return set(range(len(labels))) - set(load_model(model).lineage.find_images(labels))


def test_each_image_is_evaluated_once_by_a_model_that_did_not_train_on_it(result, sources):
    first, second = (find_unseen_images(result.path / f"fold-{number}", sources) for number in (1, 2))
    assert sorted([*first, *second]) == list(range(12))
    for fold, val_indices in zip(result.summary["folds"], (first, second), strict=True):
        directory = result.path / f"fold-{fold['fold']}"
        assert (fold["images"], fold["gain"]) == (len(val_indices), read_run(directory).summary["gain"])
        notes = json.loads((directory / "evidence/data.json").read_text())["notes"]
        assert f"{24 - len(val_indices)} unlabeled images" in notes[0]


def test_pooled_gain_has_a_confidence_interval(result, capsys):
    summary = result.summary
    gain = summary["gain"]
    assert summary["semi"]["AP"] > 0 < summary["baseline"]["AP"]
    assert gain["low"] < gain["AP"] == summary["semi"]["AP"] - summary["baseline"]["AP"] < gain["high"]
    command(out=str(result.path), resume=True, as_json=True)
    assert json.loads(capsys.readouterr().out) == summary
    command(out=str(result.path), resume=True)
    lines = capsys.readouterr().out.splitlines()
    assert lines[3].split()[:3] == ["Pooled", "12", f"{100 * summary['baseline']['AP']:.1f}"]
    assert lines[-1] == summary["verdict"]


def test_report_pools_the_folds_and_links_to_their_reports(result):
    page = (result.path / "report.html").read_text("utf-8")
    assert result.summary["verdict"] in page
    assert "Saved model" not in page
    assert [(result.path / link).is_file() for link in re.findall('<a href="(.*?)"', page)] == [True, True]


def test_interrupted_crossval_resumes_after_its_finished_folds(result, scenes, sources, tmp_path):
    arguments = sources | SHORT_RUN | {"start_from": trained(scenes), "out": tmp_path}
    directory_names = []

    def train(config, data, directory, start_time, original=cross_validation.train_generations):
        directory_names.append(directory.name)
        if len(directory_names) == 2:
            raise Killed
        return original(config, data, directory, start_time)

    with mock.patch.object(cross_validation, "train_generations", train):
        with pytest.raises(Killed):
            semidet.crossval(**arguments)
        with pytest.raises(UserError, match="folds was 2, and is now 3"):
            semidet.crossval(**arguments | {"folds": 3})
        resumed = semidet.crossval(**arguments)
    assert directory_names == ["fold-1", "fold-2", "fold-2"]
    assert resumed.summary | {"seconds": 0} == result.summary | {"seconds": 0}


def test_each_fold_trains_its_own_teachers(sources, tmp_path):
    # This simulates a rank that finishes before rank 0 has copied the generations' report data.
    with mock.patch("shutil.copytree"):
        result = semidet.crossval(**sources, **SHORT_RUN, generations=2, out=tmp_path)
    for fold in result.summary["folds"]:
        student = tmp_path / f"fold-{fold['fold']}/generation-2"
        assert len(find_unseen_images(student, sources)) == fold["images"]
    assert [row["generation"] for row in result.summary["generations"]] == [1, 2]


def test_invalid_input_is_rejected_before_anything_is_written(scenes, sources, tmp_path):
    overrides_by_message = {
        "must be at least 2": {"folds": 1},
        "Use fewer folds": {"folds": 13},
        "takes no `val`": {"val": scenes["val"]},
        "Omit baseline=false": {"baseline": False},
        "omit refit=true": {"refit": True},
        "nothing to compare": {"unlabeled": None},
        "trained on 12 images": {"labeled": scenes["labeled"], "teacher": trained(scenes)},
        "too little time for fold-1": {"steps": None, "minutes": 0.01},
    }
    for message, overrides in overrides_by_message.items():
        with pytest.raises(UserError, match=message):
            semidet.crossval(**sources | SHORT_RUN | overrides, out=tmp_path / "result")
        assert not (tmp_path / "result").exists()
    with pytest.raises(UserError, match="not a cross-validation"):
        semidet.crossval(**sources, **SHORT_RUN, out=shutil.copytree(trained(scenes), tmp_path / "run"))


def test_pooled_summary_counts_neighbors_of_training_images(result):
    runs = [read_run(result.path / f"fold-{number}") for number in (1, 2)]
    folds = [mock.Mock(val=range(fold["images"])) for fold in result.summary["folds"]]
    masks = [np.arange(len(fold.val)) == 0 for fold in folds]
    with mock.patch.object(cross_validation, "find_training_neighbors", side_effect=masks):
        summary = cross_validation._summarize_folds(runs, folds)
    assert (summary["neighbors"]["images"], summary["neighbors"]["of"]) == (2, 12)
    assert summary["verdict"].endswith(summary["neighbors"]["note"])
    assert summary["neighbors"]["val_without"]["AP"] != summary["semi"]["AP"]
