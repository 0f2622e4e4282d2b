"""The file names, the format version and the JSON type of report.json."""

from typing import Any

FORMAT_VERSION = 1
REPORT_FILENAMES = ("report.json", "report.md", "report.html")
JsonObject = dict[str, Any]
