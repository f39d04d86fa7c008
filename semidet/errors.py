"""Errors that the user can fix, as opposed to bugs in semidet.

An error or log message names a Python argument in backticks. The command line prints the running command's
option in its place, and leaves all other backticked text unchanged:

    `labeled`           --labeled
    `start_from`        --start-from
    `generations=2`     --generations 2
    `resume=True`       --resume
    `baseline=False`    --no-baseline

No message outside `semidet.cli` spells an option, except as part of a complete shell command.
"""

import errno

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# torch and OpenCV have no exception type for a failed CPU allocation, so their messages are matched.
OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "not enough memory", "insufficient memory")


class UserError(ValueError):
    """Invalid input that the user can fix. The message gives the file or key, the value and the remedy.

    Each argument is one line of the message. The command line escapes a line break within an argument,
    which can only come from a user-supplied name or value.
    """

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation of CPU or GPU memory."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    message = str(error).lower()
    return not isinstance(error, UserError) and any(phrase in message for phrase in OUT_OF_MEMORY_PHRASES)
