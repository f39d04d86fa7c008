"""Thread-parallel mapping for image decoding, which releases the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

NUM_THREADS = min(8, os.process_cpu_count() or 1)  # each may hold a whole decoded image
MAX_PREFETCHED_BYTES = 2**27


def prefetch_map[Input, Output](
    function: Callable[[Input], Output],
    inputs: Iterable[Input],
    get_nbytes: Callable[[Output], int] | None = None,
) -> Generator[Output]:
    """Yield `function(item)` in input order, with up to `2 * NUM_THREADS` results computed in advance.

    Args:
        get_nbytes: Returns a result's size. If set, only as many results are computed in advance as fit in
            `MAX_PREFETCHED_BYTES` at the latest one's size, and at least one.
    """
    futures: deque[Future[Output]] = deque()
    max_count = 1 if get_nbytes else 2 * NUM_THREADS
    executor = ThreadPoolExecutor(NUM_THREADS)
    try:
        for item in inputs:
            futures.append(executor.submit(function, item))
            while len(futures) > max_count:
                result = futures.popleft().result()
                if get_nbytes:
                    fitting_count = MAX_PREFETCHED_BYTES // max(1, get_nbytes(result))
                    max_count = min(2 * NUM_THREADS, max(1, fitting_count))
                yield result
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
