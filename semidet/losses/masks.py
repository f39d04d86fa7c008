"""Pseudo-label selection masks based on the energy score or the top-two margin.

Softmax is shift-invariant, so an out-of-distribution example with low logits can still have high confidence.
"""

from torch import Tensor

from semidet.losses._checks import check_fraction, check_logits, check_per_example, check_positive
from semidet.losses._numerics import sanitize_logits, upcast


def energy_score(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Compute the energy `-T * logsumexp(logits / T)`, which is higher out of distribution.

    Args:
        logits: (N, C, ...) predictions.
        temperature: `T`, which must be positive.

    Returns:
        The energies (N, ...), with no gradient.
    """
    check_logits(logits)
    check_positive(temperature, "temperature")
    return -temperature * sanitize_logits(upcast(logits.detach()) / temperature).logsumexp(1)


def energy_mask(logits: Tensor, max_energy: float | Tensor, temperature: float = 1.0) -> Tensor:
    """Reject out-of-distribution examples by their `energy_score`.

    Args:
        logits: (N, C, ...) predictions.
        max_energy: One number, or (N, ...) per example. The scale of the energy drifts during training, so
            derive it from the current model, for example as a high quantile over labeled examples.
        temperature: The temperature of `energy_score`.

    Returns:
        The boolean mask (N, ...) of `energy_score <= max_energy`, to pass as a loss's `weights`.
    """
    scores = energy_score(logits, temperature)
    if isinstance(max_energy, Tensor) and max_energy.ndim:
        check_per_example(max_energy, logits, "max_energy, unless it is one number,")
    return scores <= max_energy


def margin_mask(logits: Tensor, margin: float) -> Tensor:
    """Reject examples whose two most probable classes are close.

    Args:
        logits: (N, C, ...) predictions.
        margin: The minimum difference of the two probabilities, from 0 to 1.

    Returns:
        The boolean mask (N, ...) of `p_first - p_second >= margin`, to pass as a loss's `weights`.
    """
    check_logits(logits)
    check_fraction(margin, "margin")
    first, second = upcast(logits.detach()).softmax(1).topk(2, dim=1).values.unbind(1)
    return first - second >= margin
