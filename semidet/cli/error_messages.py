"""Messages for errors that the input or the machine causes, as opposed to bugs in semidet."""

import errno

from semidet.errors import DISK_FULL_ERRNOS, UserError, is_out_of_memory
from semidet.utils.text import escape_controls

REMEDIES_BY_ERRNO = {
    **dict.fromkeys(
        DISK_FULL_ERRNOS, "Free disk space there, remove what this command wrote, and run it again."
    ),
    **dict.fromkeys(
        (errno.EACCES, errno.EPERM, errno.EROFS), "Change its permissions, or choose another path."
    ),
}


def format_error(error: Exception) -> str | None:
    """Return the cause and the remedy, or None for a bug in semidet, which keeps its traceback."""
    if isinstance(error, UserError):
        return "\n".join(escape_controls(str(line)) for line in error.args)
    if is_out_of_memory(error):
        return "Out of memory. Close other programs, or use a smaller model or smaller images."
    if not isinstance(error, OSError):
        return None
    default_subject = "Writing the output" if error.errno in DISK_FULL_ERRNOS else "A file"
    remedy = REMEDIES_BY_ERRNO.get(error.errno or 0, "Check the path and its disk.")
    path = error.filename2 or error.filename or default_subject
    return escape_controls(f"{path}: {error.strerror or error}. {remedy}")
