"""The base class of analysis results."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from judge_core.filesystem import write_text_atomic
from judge_eval.display import print_text


@dataclass(kw_only=True)
class AnalysisResult:
    """A result that can be printed and saved as JSON. Field names are the JSON keys."""

    notes: list[str] = field(default_factory=list)
    """Warnings for the user, such as excluded rows and failed verdicts."""

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON representation."""
        return asdict(self)

    def save(self, path: str | Path | None) -> None:
        """Write the result as JSON to `path`, unless `path` is None."""
        if path is not None:
            text = json.dumps(self.to_dict(), indent=1, allow_nan=False)
            write_text_atomic(Path(path), text + "\n")

    def show(self) -> None:
        """Print the result to standard output."""
        for note in self.notes:
            print_text(f"Note: {note}")
