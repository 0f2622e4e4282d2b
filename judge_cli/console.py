"""Log output and progress bars on standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from judge_core.progress import ProgressState
from judge_core.progress import logger as progress_logger

if TYPE_CHECKING:
    from rich.progress import TaskID

PACKAGES = ("judge_core", "judge_serve", "judge_eval", "judge_train", "judge_cli")


class TerminalHandler(logging.Handler):
    """Draw progress records as bars, and print other records above the bars."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        super().__init__()
        self._bars = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=Console(stderr=True, markup=False, highlight=False, soft_wrap=True),
            transient=True,
            speed_estimate_period=600,
        )
        self._task_ids: dict[ProgressState, TaskID] = {}

    def emit(self, record: logging.LogRecord) -> None:
        state = getattr(record, "progress", None)
        if state is None:
            self._bars.console.print(self.format(record))
        elif state.finished:
            self._bars.remove_task(self._task_ids.pop(state))
            if not self._task_ids:
                self._bars.stop()
        elif state in self._task_ids:
            self._bars.update(self._task_ids[state], completed=state.completed)
        else:
            self._task_ids[state] = self._bars.add_task(
                state.description, total=state.total, completed=state.completed
            )
            self._bars.start()


class RepeatedReadFilter(logging.Filter):
    """Drop repeated messages of the table reader, since a command may read a file twice."""

    def __init__(self) -> None:
        super().__init__("judge_core.datasets")
        self._logged_messages: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if not super().filter(record):
            return True
        is_new = record.getMessage() not in self._logged_messages
        self._logged_messages.add(record.getMessage())
        return is_new


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Write the packages' log records of level INFO and above to standard error."""
    is_terminal = sys.stderr.isatty()
    handler = TerminalHandler() if is_terminal else logging.StreamHandler()
    handler.addFilter(RepeatedReadFilter())
    loggers = [logging.getLogger(package) for package in PACKAGES]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    progress_logger.setLevel(logging.DEBUG if is_terminal else logging.NOTSET)
    try:
        yield
    finally:
        for logger in (*loggers, progress_logger):
            logger.removeHandler(handler)
            logger.setLevel(logging.NOTSET)
