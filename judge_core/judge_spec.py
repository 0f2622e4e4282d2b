"""The label map that may follow the spec of recorded verdicts."""

import re

_LABEL_MAP_SUFFIX = re.compile(r"(?:,[\w. -]+=[\w. /-]*)*$")


def split_label_map(spec: str) -> tuple[str, dict[str, str]]:
    """Split a `spec` such as `verdicts.csv,1=fail,0=pass` into its source and its label map."""
    source = _LABEL_MAP_SUFFIX.sub("", spec)
    assignments = spec.removeprefix(source).split(",")[1:]
    return source, dict(assignment.split("=") for assignment in assignments)
