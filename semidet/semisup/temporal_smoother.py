"""Temporal smoothing of pseudo-box classes with a hidden Markov model along each video sequence.

An object keeps its class while viewpoint, lighting and distance change, and some frames are much easier to
classify than others. Forward-backward message passing turns their predictions into a prior for the others.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from semidet.augment import ViewPair
from semidet.semisup.box_voting import MIN_OBJECTNESS, PseudoBoxes
from semidet.structures.records import Record
from semidet.utils.tensors import to_device

FloatArray = NDArray[np.float64]
FrameKey = tuple[str, float]  # sequence and timestamp

TIME_CONSTANT = 50.0  # The mean time for which a class stays visible, in the unit of the timestamps.
MAX_NEIGHBORS_PER_SIDE = 16
EMISSION_EXPONENT = 0.4  # Similar frames make correlated errors, so their likelihoods are tempered.
MIN_EMISSION = 1e-3
# The candidate weights of a uniform prior in its mixture with the temporal prior. 1 disables smoothing.
UNIFORM_PRIOR_WEIGHTS = np.array([1, 0.8, 0.6, 0.4, 0.2, 0.1, 0.03])
# Added to each class's box count, so that a class with few boxes cannot decide the mixture weight.
PSEUDO_COUNT = 3
MAX_STORED_FRAMES = 20_000
# In the second pass over whole sequences, each prior comes from neighbors that the first has corrected.
NUM_PASSES = 2


class TemporalSmoother:
    """Multiplies class probabilities by a prior from neighboring frames.

    Only pairs with a `sequence` and a `time` take part. The weight of the prior maximizes the class-balanced
    log-likelihood of the labels predicted so far. It is therefore 0 for shuffled frames, and for objects
    that are visible too briefly.
    """

    def __init__(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self._sorted_timestamps: dict[str, list[float]] = {}
        # The (K,) emission likelihoods of each frame, scaled to a maximum of 1.
        self._predicted_emissions: dict[FrameKey, FloatArray] = {}
        self._ground_truth_emissions: dict[FrameKey, FloatArray] = {}
        self._box_counts = np.zeros(num_classes)
        # Summed over the boxes of each class, under each of `UNIFORM_PRIOR_WEIGHTS`.
        self._log_likelihood = np.zeros((num_classes, len(UNIFORM_PRIOR_WEIGHTS)))

    @property
    def weight(self) -> float:
        """The mixture weight of the temporal prior, in [0, 1)."""
        mean_log_likelihood = self._log_likelihood / (self._box_counts[:, None] + PSEUDO_COUNT)
        return float(1 - UNIFORM_PRIOR_WEIGHTS[mean_log_likelihood.sum(0).argmax()])

    def add_ground_truth(self, sequence: str, timestamp: float, labels: Iterable[int]) -> None:
        """Record the `labels`, in 1..K, of a labeled frame. They override predictions for that frame."""
        if class_indices := [label - 1 for label in labels]:
            emission = np.full(self.num_classes, MIN_EMISSION)
            emission[class_indices] = 1
            self._store_emission(self._ground_truth_emissions, (sequence, timestamp), emission)

    def add_labeled_frames(self, records: Iterable[Record]) -> None:
        """Call `add_ground_truth` for each of `records`, which must have a `sequence` and a `time`."""
        for record in records:
            assert record.sequence and record.time is not None
            self.add_ground_truth(record.sequence, record.time, record.labels)

    def refine_labels(self, pseudo_boxes: PseudoBoxes, pairs: Sequence[ViewPair]) -> PseudoBoxes:
        """Record the (B, M) `pseudo_boxes`, and return them with smoothed class probabilities.

        The prior comes from all frames recorded so far, whether their timestamps are earlier or later.
        A box with score 0 keeps that score.
        """
        frame_keys = {
            index: (pair.sequence, pair.time)
            for index, pair in enumerate(pairs)
            if pair.sequence is not None and pair.time is not None
        }
        if not frame_keys or self.num_classes == 1:
            return pseudo_boxes
        has_score = pseudo_boxes.scores > 0
        evidence_mask = pseudo_boxes.valid_mask & has_score & (pseudo_boxes.objectness >= MIN_OBJECTNESS)
        evidence = (pseudo_boxes.probabilities * evidence_mask[..., None]).float().cpu().numpy().astype(float)
        priors = np.ones((len(pairs), self.num_classes))
        weight = self.weight
        for index, frame_key in frame_keys.items():
            frame_evidence = evidence[index][evidence[index].any(1)]
            priors[index] = self._record_frame(frame_key, frame_evidence)
        if weight == 0:
            return pseudo_boxes
        posterior = _compute_posterior(pseudo_boxes.probabilities, priors[:, None], weight)
        refined = pseudo_boxes.with_class_probabilities(posterior)
        return refined._replace(scores=refined.scores * has_score)

    def refine_sequences(
        self, probabilities: Tensor, objectness: Tensor, box_indices_by_frame: Mapping[FrameKey, list[int]]
    ) -> Tensor:
        """Record all frames first, and then return the smoothed (N, K) `probabilities` of their boxes.

        Args:
            objectness: (N,) Unlikely boxes are smoothed, but do not affect the priors.
        """
        if self.num_classes == 1:
            return probabilities
        is_evidence = (objectness >= MIN_OBJECTNESS).numpy()

        def select_evidence(rows: Tensor, indices: list[int]) -> FloatArray:
            return rows.numpy()[indices][is_evidence[indices]].astype(float)

        for frame_key, indices in box_indices_by_frame.items():
            self._record_frame(frame_key, select_evidence(probabilities, indices))
        if (weight := self.weight) == 0:
            return probabilities
        priors = np.ones(probabilities.shape)
        posterior = probabilities
        for pass_index in range(NUM_PASSES):
            if pass_index:  # Smoothed labels would confirm their own prior, so they do not update `weight`.
                for frame_key, indices in box_indices_by_frame.items():
                    self._store_predictions(frame_key, select_evidence(posterior, indices))
            for frame_key, indices in box_indices_by_frame.items():
                priors[indices] = self._compute_prior(*frame_key)
            posterior = _compute_posterior(probabilities, priors, weight)
        return posterior

    def state_dict(self) -> dict[str, Any]:
        """Return the state derived from predictions. Ground truth must be added again on resume."""
        return {
            "places": list(self._predicted_emissions),
            "objects": torch.tensor(self._box_counts),
            "foretold": torch.tensor(self._log_likelihood),
            "fits": torch.tensor(np.array(list(self._predicted_emissions.values()))),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._box_counts = state["objects"].cpu().numpy().copy()
        self._log_likelihood = state["foretold"].cpu().numpy().copy()
        emissions = state["fits"].cpu().numpy().copy()
        self._predicted_emissions = dict(zip(state["places"], emissions, strict=True))
        self._sorted_timestamps = {}
        for sequence, timestamp in sorted(self._predicted_emissions | self._ground_truth_emissions):
            self._sorted_timestamps.setdefault(sequence, []).append(timestamp)

    def _compute_prior(self, sequence: str, timestamp: float) -> FloatArray:
        """Return the (K,) class prior at `timestamp` from the other frames, scaled to a mean of 1."""
        timestamps = self._sorted_timestamps.get(sequence, [])
        left = bisect_left(timestamps, timestamp)
        right = bisect_right(timestamps, timestamp)
        earlier = timestamps[max(0, left - MAX_NEIGHBORS_PER_SIDE) : left]
        later = timestamps[right : right + MAX_NEIGHBORS_PER_SIDE]
        forward_message = self._propagate_belief(sequence, [*earlier, timestamp])
        backward_message = self._propagate_belief(sequence, [*reversed(later), timestamp])
        prior = forward_message * backward_message
        return prior / prior.mean()

    def _record_frame(self, frame_key: FrameKey, probabilities: FloatArray) -> FloatArray:
        """Return a frame's (K,) prior, after scoring it on the (N, K) `probabilities` and storing them."""
        prior = self._compute_prior(*frame_key)
        class_indices = probabilities.argmax(1)
        np.add.at(self._box_counts, class_indices, 1)
        likelihood = UNIFORM_PRIOR_WEIGHTS + (1 - UNIFORM_PRIOR_WEIGHTS) * prior[class_indices, None]
        np.add.at(self._log_likelihood, class_indices, np.log(likelihood))
        self._store_predictions(frame_key, probabilities)
        return prior

    def _store_predictions(self, frame_key: FrameKey, probabilities: FloatArray) -> None:
        if not len(probabilities):
            return
        if frame_key in self._predicted_emissions or len(self._predicted_emissions) < MAX_STORED_FRAMES:
            emission = (probabilities / probabilities.max(1, keepdims=True)).max(0) ** EMISSION_EXPONENT
            self._store_emission(self._predicted_emissions, frame_key, emission.clip(MIN_EMISSION))

    def _propagate_belief(self, sequence: str, timestamps: list[float]) -> FloatArray:
        """Return the (K,) belief at the last of `timestamps`, given the frames at the others."""
        belief = np.ones(self.num_classes)
        for timestamp, next_timestamp in pairwise(timestamps):
            frame_key = (sequence, timestamp)
            is_labeled = frame_key in self._ground_truth_emissions
            emissions = self._ground_truth_emissions if is_labeled else self._predicted_emissions
            belief = belief * emissions[frame_key]
            persistence = np.exp(-abs(next_timestamp - timestamp) / TIME_CONSTANT)
            # Normalize by the maximum instead of the sum, because several classes may be visible at once.
            belief = persistence * belief / belief.max() + (1 - persistence) / self.num_classes
        return belief

    def _store_emission(
        self, emissions: dict[FrameKey, FloatArray], frame_key: FrameKey, emission: FloatArray
    ) -> None:
        if frame_key not in self._predicted_emissions and frame_key not in self._ground_truth_emissions:
            sequence, timestamp = frame_key
            insort(self._sorted_timestamps.setdefault(sequence, []), timestamp)
        emissions[frame_key] = emission


def _compute_posterior(probabilities: Tensor, temporal_priors: FloatArray, weight: float) -> Tensor:
    """Multiply the (..., K) `probabilities` by a mixture of `temporal_priors` and a uniform prior."""
    priors = torch.from_numpy(weight * temporal_priors + 1 - weight).float()
    return normalize(probabilities * to_device(priors, probabilities.device), p=1, dim=-1)
