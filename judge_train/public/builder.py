"""Build a public set's directory of golden files, rubrics and recorded verdicts."""

import json
from dataclasses import dataclass
from pathlib import Path

from judge_core.errors import InputError
from judge_train.bundled import write_bundle
from judge_train.public.download import fetch_files, load_pinned_hashes
from judge_train.public.open_qa import OPEN_QA
from judge_train.public.pairs import LLMBAR_NATURAL, PANDALM
from judge_train.public.summeval import SUMMEVAL
from judge_train.public.xstest import XSTEST

DATASET_SPECS = {
    "pandalm": PANDALM,
    "xstest": XSTEST,
    "open-qa": OPEN_QA,
    "summeval": SUMMEVAL,
    "llmbar-natural": LLMBAR_NATURAL,
}


@dataclass(frozen=True)
class PullResult:
    """The row count of each written file, and the set's attribution."""

    rows: dict[Path, int]
    credit: str
    licence: str
    repositories: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"{path}: {row_count:,} rows" for path, row_count in self.rows.items()]
        sources = ", ".join(f"github.com/{name}" for name in self.repositories)
        lines += [f"Credit: {self.credit}", f"Licence: {self.licence}", f"Source: {sources}"]
        return "\n".join(lines)


def pull(
    name: str, out: str | Path, source: str | Path | None = None, *, overwrite: bool = False
) -> PullResult:
    """Download a public set and convert it.

    Args:
        name: The name of the set, such as `xstest`.
        out: The output directory.
        source: A directory with the upstream files, or the URL of a mirror. None means GitHub.
        overwrite: Whether to replace files in `out` whose content differs.
    """
    if name not in DATASET_SPECS:
        raise InputError(f"Unknown public set {name!r}. Choose one of: {', '.join(DATASET_SPECS)}.")
    spec, out = DATASET_SPECS[name], Path(out)
    if out.is_file():
        raise InputError(f"--out must be a directory, but {out} is a file.")
    upstream = fetch_files(load_pinned_hashes(spec.repositories), source)
    tables = {out / f"{stem}.jsonl": rows for stem, rows in spec.build_tables(upstream).items()}
    contents = {out / "rubrics.yaml": spec.rubrics_yaml.encode()} | {
        path: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
        for path, rows in tables.items()
    }
    write_bundle(contents, upstream.paths, overwrite=overwrite)
    row_counts = {path: len(rows) for path, rows in tables.items()}
    return PullResult(row_counts, spec.credit, spec.licence, spec.repositories)
