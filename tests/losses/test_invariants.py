"""Invariants that hold for every function and module of `semidet.losses`."""

import math
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from semidet import losses as L

NUM_CLASSES = 3


def make_labels(x):
    return x.detach().argmin(1)


def make_soft_labels(x):
    return L.guess_labels([x])


def make_mask(x):
    return L.margin_mask(x, 0.1)


def make_thresholds(x):
    return torch.linspace(0.3, 0.6, NUM_CLASSES, device=x.device)


# Each takes two logits of one shape, and its result has a gradient to the first.
LOSSES = {
    "cross_entropy": lambda a, b: L.cross_entropy(a, make_labels(b), make_mask(b)).sum(),
    "soft cross_entropy": lambda a, b: L.cross_entropy(a, make_soft_labels(b)).sum(),
    "binary_cross_entropy": lambda a, b: L.binary_cross_entropy(a, b > 0, b < 1).sum(),
    "focal": lambda a, b: L.focal_loss(a, make_labels(b), make_mask(b), gamma=0.5).sum(),
    "sigmoid_focal": lambda a, b: L.sigmoid_focal_loss(a, b > 0, b < 1).sum(),
    "pseudo_label": lambda a, b: L.pseudo_label_loss(a, 0.5)[0],
    "soft pseudo_label": lambda a, b: L.pseudo_label_loss(a, 0.5, temperature=0.5, logits_teacher=b)[0],
    "fixmatch_unlabeled": lambda a, b: L.fixmatch_unlabeled_loss(b, a, 0.5)[0],
    "semi_supervised": lambda a, b: (
        L.semi_supervised_loss(a, make_soft_labels(b), a, 0.5, 2.0, weights=make_mask(b)).total
    ),
    "fixmatch": lambda a, b: (
        L.fixmatch_loss(a, make_labels(b), b, a, make_thresholds(a), weights=make_mask(b)).total
    ),
    "mean_teacher": lambda a, b: L.mean_teacher_consistency(a, b),
    "mean_teacher kl": lambda a, b: L.mean_teacher_consistency(a, b, divergence="kl", weights=make_mask(b)),
    "pi_model": lambda a, b: L.pi_model_consistency(a, b, weights=make_mask(b)),
    "pi_model kl": lambda a, b: L.pi_model_consistency(a, b, divergence="kl"),
    "entropy": lambda a, b: L.entropy_minimization_loss(a, weights=make_mask(b)),
    "mixmatch": lambda a, b: (
        L.mixmatch_loss(a, make_soft_labels(b), a, make_soft_labels(b), weights=make_mask(b)).total
    ),
}
SELECTORS = {
    "confident": lambda a, b: L.confident_pseudo_labels(a, [0.3, 0.5, 0.9]),
    "accepted fraction": lambda a, b: (
        L.pseudo_label_loss(a, 0.5)[1],
        L.fixmatch_unlabeled_loss(b, a, 0.5)[1],
    ),
    "quantile": lambda a, b: L.quantile_thresholds(a, 0.5),
    "margin": lambda a, b: make_mask(a),
    "energy": lambda a, b: (L.energy_score(a), L.energy_mask(a, -1.0)),
    "align": lambda a, b: L.align_distribution(a, [1, 2, 0]),
    "balance": lambda a, b: L.class_balance_of_pseudo_labels(a, 0.5),
    "balanced mask": lambda a, b: L.class_balanced_mask(*L.confident_pseudo_labels(a, 0.5), NUM_CLASSES, 99),
    "guess": lambda a, b: L.guess_labels([a, b]),
}
STATEFUL_OR_RANDOM = {
    "freematch": lambda a, b: L.SelfAdaptiveThreshold(NUM_CLASSES).to(a.device)(a),
    "running alignment": lambda a, b: L.DistributionAlignment([1, 2, 3]).to(a.device)(a),
    "ensemble": lambda a, b: (
        L.TemporalEnsemble(99, NUM_CLASSES, size=a.shape[2:]).to(a.device).update(torch.arange(len(a)), a)
    ),
    "mixing": lambda a, b: L.mixmatch_batch(
        torch.ones_like(a), make_labels(a), [torch.ones_like(b)], make_soft_labels(b)
    ),
}
METRICS = {
    "temperature": lambda a, b: L.fit_temperature(a, make_labels(b)),
    "calibration": lambda a, b: L.expected_calibration_error(a, make_labels(b)),
    "curve": lambda a, b: L.precision_coverage_curve(a, make_soft_labels(b)),
}
ON_DEVICE = LOSSES | SELECTORS | STATEFUL_OR_RANDOM
ALL_FUNCTIONS = ON_DEVICE | METRICS


def make_logits(*shape, dtype=torch.float32):
    return [(2 * torch.randn(shape)).to(dtype).requires_grad_() for _ in range(2)]


def make_masked_logits(*shape, dtype=torch.float32):
    a, b = (
        logits.detach().masked_fill(torch.rand(shape) < 0.4, -math.inf)
        for logits in make_logits(*shape, dtype=dtype)
    )
    a[0], b[0], a[1], b[2] = -math.inf, -math.inf, -math.inf, -math.inf
    return a.requires_grad_(), b.requires_grad_()


def make_extreme_logits(*shape):
    return [(6e4 * logits.detach().sign()).half().requires_grad_() for logits in make_logits(*shape)]


EDGE_CASES = {
    "empty": lambda: make_logits(0, NUM_CLASSES),
    "empty dense": lambda: make_logits(0, NUM_CLASSES, 2, 4),
    "one example": lambda: make_logits(1, NUM_CLASSES),
    "-inf": lambda: make_masked_logits(20, NUM_CLASSES),
    "-inf dense bfloat16": lambda: make_masked_logits(4, NUM_CLASSES, 2, 4, dtype=torch.bfloat16),
    "lowest float": lambda: [
        x.detach().nan_to_num().requires_grad_() for x in make_masked_logits(20, NUM_CLASSES)
    ],
    "float16 extremes": lambda: make_extreme_logits(20, NUM_CLASSES),
}


@pytest.mark.parametrize("name", ALL_FUNCTIONS)
@pytest.mark.parametrize("case", EDGE_CASES)
def test_results_and_gradients_are_finite_and_inputs_unchanged(name, case):
    a, b = EDGE_CASES[case]()
    before = a.clone(), b.clone()
    result = ALL_FUNCTIONS[name](a, b)
    assert all(torch.as_tensor(output).isfinite().all() for output in tree_leaves(result))
    assert torch.equal(a, before[0]) and torch.equal(b, before[1])
    if name in LOSSES:
        result.backward()
        assert a.grad.isfinite().all() and result.dtype == torch.float32
        assert len(a) or result == 0


@pytest.mark.parametrize("name", LOSSES | SELECTORS | METRICS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_under_autocast_gives_the_float32_result(name, dtype):
    a, b = make_logits(20, NUM_CLASSES, dtype=dtype)
    with torch.autocast("cpu", dtype):
        result = ALL_FUNCTIONS[name](a, b)
    torch.testing.assert_close(result, ALL_FUNCTIONS[name](a.float(), b.float()))


@pytest.mark.parametrize("name", [*LOSSES, "quantile", "balance", "freematch", "temperature", "calibration"])
def test_each_pixel_of_dense_logits_is_one_example(name):
    dense = make_logits(2, NUM_CLASSES, 4, 5)
    flat = [logits.permute(0, 2, 3, 1).reshape(-1, NUM_CLASSES) for logits in dense]
    torch.testing.assert_close(ALL_FUNCTIONS[name](*dense), ALL_FUNCTIONS[name](*flat), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_first_and_second_derivatives_match_finite_differences(name):
    a, b = make_logits(16, NUM_CLASSES, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda a: LOSSES[name](a, b), a, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda a: LOSSES[name](a, b), a, fast_mode=True)


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.add(operation)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ON_DEVICE)
def test_no_device_synchronization(name):
    """These are PyTorch's own tags for operations whose result or shape the host must read."""
    sync_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    with OperationRecorder() as recorder:
        ON_DEVICE[name](*make_logits(20, NUM_CLASSES))
    # Indexing has the tag because of boolean masks, which the meta device below rejects.
    assert {op for op in recorder.operations if sync_tags & set(op.tags)} <= {torch.ops.aten.index.Tensor}
    result = ON_DEVICE[name](*torch.zeros(2, 20, NUM_CLASSES, device="meta"))
    assert all(output.is_meta for output in tree_leaves(result))


def test_fullgraph_compile_matches_eager_values_and_gradients():
    def make_step():
        adaptive, alignment = L.SelfAdaptiveThreshold(NUM_CLASSES), L.DistributionAlignment([1, 2, 3])
        ensemble = L.TemporalEnsemble(20, NUM_CLASSES)

        def step(a, b):
            losses = torch.stack([loss(a, b) for loss in LOSSES.values()])
            state = adaptive(b), alignment(b), ensemble.update(torch.arange(20), b)
            return losses, state, [select(a, b) for select in SELECTORS.values()]

        return step

    a, b = make_masked_logits(20, NUM_CLASSES)
    eager, compiled = make_step()(a, b), torch.compile(make_step(), fullgraph=True, backend="aot_eager")(a, b)
    torch.testing.assert_close(compiled, eager)
    gradients = [torch.autograd.grad(losses.sum(), (a, b)) for losses, *_ in (compiled, eager)]
    torch.testing.assert_close(*gradients)


def test_changing_weight_and_threshold_does_not_recompile():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    step = torch.compile(L.fixmatch_loss, fullgraph=True, backend=backend)
    a, b = make_logits(20, NUM_CLASSES)
    for step_index in range(6):
        arguments = a, make_labels(b), b, a, 0.5 + step_index / 20, L.ramp_up_weight(step_index, 10)
        torch.testing.assert_close(step(*arguments), L.fixmatch_loss(*arguments))
    assert len(graphs) <= 2


def test_import_loads_only_torch_and_standard_library():
    script = (
        "import sys, torch; before = set(sys.modules); import semidet.losses, semidet.ema;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert set(result.stdout.split()) - {"torch"} == {"semidet"}
