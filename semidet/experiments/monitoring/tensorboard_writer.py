"""Write the records of metrics.jsonl as TensorBoard scalars."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from semidet.utils.text import escape_controls

logger = logging.getLogger("semidet")


class TensorBoardWriter:
    """Does nothing unless the optional `tensorboard` package is installed."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._is_enabled = find_spec("tensorboard") is not None
        self._writer: Any = None

    def write(self, record: dict[str, Any]) -> None:
        if not self._is_enabled:
            return
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # Purging hides what an interrupted run wrote after its last checkpoint.
            try:
                self._writer = SummaryWriter(str(self._directory), purge_step=record["step"])
            except UnicodeEncodeError:
                logger.warning(
                    "TensorBoard requires a UTF-8 path, so %s gets no event files.", self._directory
                )
                self._is_enabled = False
                return
        for key, value in record.items():
            for name, scalar in value.items() if isinstance(value, dict) else [("", value)]:
                if isinstance(scalar, float):
                    self._writer.add_scalar(
                        escape_controls(f"{key}/{name}".rstrip("/")), scalar, record["step"]
                    )

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
