"""A GPU launches the same kernels for any batch size."""

from collections import Counter

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from semidet import TeacherStudent
from semidet.ops import dispatch
from semidet.semisup import teacher_student
from semidet.semisup.labeled_targets import build_labeled_targets
from tests.support import build_tiny_detector, make_random_batch


class OperatorCounter(TorchDispatchMode):
    """Counts operators, except those on uint8 images, which the host packs before their upload."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not (isinstance(result, Tensor) and result.dtype == torch.uint8):
            self.counts[str(operator)] += 1
        return result


def test_operator_count_is_independent_of_batch_size(monkeypatch):
    monkeypatch.setattr(dispatch, "is_cpu", lambda tensor: False)
    model = TeacherStudent(build_tiny_detector(), burn_in=0, threshold=0.0)
    # Copy-paste and the padding of the ground truth run on the host, for each image.
    model._copy_paste.probability = 0
    (image,), (target,) = make_random_batch([2])
    image = (255 * image).byte()
    pair = model.views.pair(image)

    def count_operators(batch_size):
        images, targets = [image] * batch_size, [target] * batch_size
        ground_truth = build_labeled_targets(images, targets, None, torch.device("cpu"))
        monkeypatch.setattr(teacher_student, "build_labeled_targets", lambda *_: ground_truth)
        with OperatorCounter() as counter:
            sum(model(images, targets, [pair] * batch_size).values()).backward()
        return counter.counts

    count_operators(1)  # Fills the anchor cache and allocates the gradients.
    assert count_operators(2) == count_operators(3)
