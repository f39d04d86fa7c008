import re
from dataclasses import replace

import numpy as np
import pytest

from semidet.config.train_config import TrainConfig
from semidet.evaluation import Look, check_counts, check_looks
from semidet.evaluation.diagnostics import ADVICE

HIGH_SCORES, LOW_SCORES = np.linspace(0.6, 1, 60).tolist(), np.linspace(0, 0.7, 60).tolist()
HEALTHY = Look(
    0.4,
    0.6,
    objects=100,
    accepted=70,
    precision=0.85,
    loss=1,
    held_out_scores=HIGH_SCORES,
    pool_scores=HIGH_SCORES,
)


def get_names(diagnostics):
    return [diagnostic.name for diagnostic in diagnostics]


@pytest.mark.parametrize(
    ("accepted", "frames", "expected"),
    [
        ([150, 30], 200, []),
        ([0, 0], 200, ["starvation"]),
        ([0, 0], 20, []),
        ([900, 100], 200, ["flooding"]),
        ([270, 30], 10, ["flooding"]),
        ([45, 5], 10, []),
        ([200, 0], 200, ["class collapse"]),
        ([50, 150], 200, ["class collapse"]),
    ],
)
def test_counts_are_compared_with_the_labels(accepted, frames, expected):
    assert get_names(check_counts(accepted, frames, [90, 10], 100)) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([{}], []),
        ([{"ap50": 0.05, "pool_scores": LOW_SCORES}], ["weak teacher"]),
        ([{"pool_scores": LOW_SCORES}], ["mismatch"]),
        ([{}, {"ap": 0.2, "loss": 0.5}], ["mismatch"]),
        ([{}, {"ap": 0.2, "loss": 1.5}], []),
        (
            [{}, {"accepted": 80, "precision": 0.75}, {"accepted": 120, "precision": 0.65}],
            ["confirmation bias"],
        ),
        (
            [{"accepted": 322, "precision": 0.11}, {"accepted": 1395, "precision": 0.02}],
            ["confirmation bias"],
        ),
        ([{"precision": 0.0}, {"accepted": 200, "precision": 0.0}], []),
        ([{}, {"accepted": 60, "precision": 0.5}], []),
        ([{"accepted": 0, "precision": None}, {}], []),
    ],
)
def test_evaluations_are_compared_with_earlier_ones(changes, expected):
    assert get_names(check_looks([replace(HEALTHY, **change) for change in changes])) == expected


@pytest.mark.parametrize(("classes", "images"), [(1, 8), (3, 20), (30, 60), (80, 100)])
def test_sampling_noise_rarely_triggers_a_diagnostic(classes, images):
    rng, diagnostic_count = np.random.default_rng(0), 0
    for _ in range(100):
        class_prior = rng.dirichlet(np.ones(classes))
        diagnostic_count += len(
            check_counts(rng.multinomial(200, class_prior), 200, rng.multinomial(images, class_prior), images)
        )
        scores = {key: rng.random(images).tolist() for key in ("held_out_scores", "pool_scores")}
        looks = [
            replace(HEALTHY, accepted=count, precision=rng.binomial(count, 0.8) / count, **scores)
            for count in (images // 2, images)
        ]
        diagnostic_count += len(check_looks(looks[:1]) + check_looks(looks))
    assert diagnostic_count <= 6


def test_control_characters_in_class_names_are_escaped():
    (collapse,) = check_counts([200, 0], 200, [50, 50], 100, ["\x1b[2J", "b\nc"])
    assert str(collapse).isprintable()


def test_advice_names_existing_settings():
    assert set(re.findall(r"(\w+)=", " ".join(ADVICE.values()))) <= set(TrainConfig.model_fields)
