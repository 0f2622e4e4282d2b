"""A fit with `shorten`, from calibration to the served verdicts."""

import json

import pytest

from judge_serve import Judge
from judge_train import fit
from tests.fakes import RUBRICS
from tests.golden_sets import FAST_FIT_CONFIG, make_golden_rows

FILLER = [f"Shop {index} sells lamps." for index in range(40)]


@pytest.mark.parametrize("method", ["solve", "gradient"])
def test_shortened_verdicts_are_calibrated_only_as_fitted(tiny_base, tmp_path, method):
    rows = make_golden_rows(40, ["correct"])
    rows = [row | {"context": FILLER} for row in rows]
    config = FAST_FIT_CONFIG | {"method": method, "calibration_share": 0.3}
    fit(
        rows,
        RUBRICS,
        tmp_path,
        base=tiny_base,
        config=config,
        max_tokens=350,
        shorten=True,
        folds=0,
    )

    def get_flags(**options):
        with Judge.load(tmp_path, **options) as judge:
            verdicts = judge.run([rows[0], rows[1] | {"context": FILLER[:1]}])
        return [(bool(verdict.shortened), verdict.calibrated) for verdict in verdicts]

    assert get_flags() == [(True, True), (False, False)]
    assert get_flags(max_tokens=400)[0] == (True, False)
    # A manifest without the count was calibrated on rows that were truncated in the middle.
    path = tmp_path / "judge.json"
    manifest = json.loads(path.read_text())
    del manifest["calibration"]["correct"]["shortened_rows"]
    path.write_text(json.dumps(manifest))
    assert get_flags()[0] == (True, False)
