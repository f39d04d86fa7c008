"""Teacher-student training with online pseudo-labels."""

from semidet.semisup.pseudo_labeler import PseudoLabelStats
from semidet.semisup.teacher_student import TeacherStudent

__all__ = ["PseudoLabelStats", "TeacherStudent"]
