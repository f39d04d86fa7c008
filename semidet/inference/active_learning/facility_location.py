"""Greedy facility location: rank images by how much of the whole set each one newly represents."""

import heapq
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semidet.inference.active_learning.foreground import MIN_FOREGROUND_WEIGHT
from semidet.utils.text import format_count

MAX_CANDIDATES = 4096  # images that are compared pairwise; a larger set is sampled
MIN_REPRESENTED_SIMILARITY = 0.5
BACKGROUND_REASON = "background only"


class Pick(NamedTuple):
    """A selected image."""

    image_index: int
    reason: str


def sample_candidates(
    weights: NDArray, count: int, rng: np.random.Generator
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float64]]]:
    """Partition the images into samples by weighted sampling without replacement, with exponential keys.

    The first sample suffices for selecting `count` images, unless most of it turns out to be excluded.

    Returns:
        Each sample's sorted indices, and their inclusion probabilities.
    """
    random_keys = rng.exponential(size=len(weights)) / weights
    order = np.argsort(random_keys)
    sample_size = max(MAX_CANDIDATES, 2 * count)
    for start in range(0, len(order), sample_size):
        indices = np.sort(order[start : start + sample_size])
        max_key = random_keys[indices].max() if start + sample_size < len(order) else np.inf
        yield indices, -np.expm1(-max_key * weights[indices])


class FacilityLocation:
    """The similarities of n candidates to the clients, which are the images to represent.

    Args:
        points: (n, D) the candidates' embeddings.
        labeled_points: (m, D) those of the labeled images, which cover their neighbors from the start.
        foreground_weights: (n,) from 0 to 1. They scale an image's worth as a candidate and as a client.
        count: The number of images that will be selected.

    Attributes:
        clients: The candidates that are clients: at most `MAX_CANDIDATES`, evenly spaced.
        similarity: (n, clients) from 0 to 1.
    """

    def __init__(
        self,
        points: NDArray[np.float32],
        labeled_points: NDArray[np.float32],
        foreground_weights: NDArray,
        count: int,
    ) -> None:
        self.clients = slice(None, None, -(-len(points) // MAX_CANDIDATES))
        self._foreground_weights = foreground_weights
        distances = compute_squared_distances(points, points[self.clients])
        # With this bandwidth, each selected image covers about 1 / (count + 1) of the non-empty clients.
        client_weights = foreground_weights[self.clients]
        is_foreground = client_weights >= MIN_FOREGROUND_WEIGHT * client_weights.max()
        foreground_distances = distances[self.clients][np.ix_(is_foreground, is_foreground)]
        bandwidth = np.median(np.quantile(foreground_distances, 1 / (count + 1), axis=1)) + 1e-6
        self.similarity = 1 / (1 + distances / bandwidth)
        labeled_distances = compute_squared_distances(labeled_points, points[self.clients])
        self._initial_coverage = 1 / (1 + labeled_distances.min(0, initial=np.inf) / bandwidth)

    def rank(
        self,
        candidate_weights: NDArray,
        get_client_values: Callable[[], NDArray],
        get_reason: Callable[[int], str],
    ) -> Iterator[Pick]:
        """Yield all candidates by lazy greedy selection. Gains only decrease, so most need no recomputation.

        Args:
            candidate_weights: (n,) factors of the candidates' gains.
            get_client_values: Returns (clients,) the value of covering each. It is called again after each
                pick has been consumed, and no value may grow.
            get_reason: Describes the content of a candidate that is not empty.
        """
        candidate_weights = candidate_weights * self._foreground_weights
        coverage = self._initial_coverage
        heap = [(-np.inf, index) for index in range(len(self.similarity))]
        while heap:
            client_values = get_client_values() * self._foreground_weights[self.clients]
            while True:
                _, index = heapq.heappop(heap)
                gains = (self.similarity[index] - coverage).clip(0)
                entry = (-candidate_weights[index] * (gains @ client_values), index)
                if not heap or entry <= heap[0]:
                    break
                heapq.heappush(heap, entry)
            is_represented = (gains > 0) & (self.similarity[index] >= MIN_REPRESENTED_SIMILARITY)
            represented = format_count(max(1, int(is_represented.sum())), "image")
            is_empty = self._foreground_weights[index] < MIN_FOREGROUND_WEIGHT
            yield Pick(
                index, f"{BACKGROUND_REASON if is_empty else get_reason(index)}; represents {represented}"
            )
            coverage = np.maximum(coverage, self.similarity[index])


def compute_squared_distances(rows: NDArray[np.float32], columns: NDArray[np.float32]) -> NDArray[np.float32]:
    distances = rows @ (-2 * columns.T)
    distances += np.square(rows).sum(1, keepdims=True)
    distances += np.square(columns).sum(1)
    return distances.clip(0, out=distances)
