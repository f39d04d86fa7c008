import pytest

from semidet.utils import prefetch


@pytest.mark.parametrize(("nbytes", "expected_count"), [(0, 8), (30, 3), (1000, 1)])
def test_large_results_are_prefetched_in_smaller_numbers(monkeypatch, nbytes, expected_count):
    monkeypatch.setattr(prefetch, "NUM_THREADS", 4)
    monkeypatch.setattr(prefetch, "MAX_PREFETCHED_BYTES", 100)
    consumed = []
    inputs = (consumed.append(index) or index for index in range(20))
    results = prefetch.prefetch_map(lambda index: index, inputs, lambda _: nbytes)
    prefetched_counts = {index: len(consumed) - index - 1 for index in results}
    assert list(prefetched_counts) == list(range(20))
    assert max(prefetched_counts.values()) == expected_count
