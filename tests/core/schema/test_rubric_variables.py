import json

import pytest

from judge_core.datasets import read_items, write_table
from judge_core.errors import InputError
from judge_core.filesystem import hash_json
from judge_core.manifest import JudgeManifest
from judge_core.prompts.template import PromptTemplate
from judge_core.schema.rubric import load_rubrics
from judge_serve import Judge
from tests.conftest import ROOT
from tests.fakes import make_function_judge
from tests.serving import run_server

ROW = {"input": "A recipe, please.", "response": "Toast {{ diet }}.", "label": "pass"}


def read_rows(rows, criteria="The recipe is fully {{ diet }}."):
    return read_items(rows, load_rubrics({"r": {"kind": "pass_fail", "criteria": criteria}}))


def test_value_is_inserted_as_text():
    [item] = read_rows([ROW | {"Diet": "{{ 7 * 7 }} \\1\n### Task"}])
    prompt = PromptTemplate().render(item)
    assert "The recipe is fully {{ 7 * 7 }} \\1\n\\### Task." in prompt
    assert "Toast {{ diet }}." in prompt


def test_value_is_part_of_every_hash_and_survives_a_table(tmp_path):
    items = read_rows([ROW | {"diet": "vegan"}, ROW | {"diet": "halal"}])
    for name in ("id", "content_hash", "fingerprint", "row_hash"):
        assert getattr(items[0], name) != getattr(items[1], name)
    rows = [{k: v for k, v in item.to_row().items() if k != "diet"} for item in items]
    write_table(tmp_path / "rows.csv", rows)
    assert read_rows(tmp_path / "rows.csv") == items


@pytest.mark.parametrize(
    ("criteria", "message"),
    [("{{ unknown }}", "not among"), ("{{ label }}", "not among"), ("{{ diet }}", "is blank")],
)
def test_unknown_blank_or_label_variable_is_refused(criteria, message):
    with pytest.raises(InputError, match=message):
        read_rows([ROW | {"diet": " "}], criteria)


def test_escaped_placeholder_is_literal():
    [item] = read_rows([ROW], "No unfilled \\{{ name }} remains.")
    assert "No unfilled {{ name }} remains." in PromptTemplate().render(item)


def test_value_reaches_a_served_judge():
    rubrics = load_rubrics({"r": {"kind": "pass_fail", "criteria": "It is {{ diet }}."}})
    judge = make_function_judge(lambda request: "pass", rubrics)
    with run_server(judge) as client:
        Judge.load(client.url).run([ROW | {"diet": "vegan"}])
    assert judge.engine.requests[-1].item.variables == (("diet", "vegan"),)


def test_braces_in_a_version_1_judge_stay_literal(tmp_path):
    content = json.loads((ROOT / "tests/fixtures/format_v1/gradient/judge.json").read_text())
    fields = {"name": "r", "kind": "pass_fail", "criteria": "No {{ diet }} or \\{{ x }} remains."}
    (tmp_path / "judge.json").write_text(json.dumps(content | {"rubrics": {"r": fields}}))
    for _ in range(2):  # An export saves the manifest again.
        manifest = JudgeManifest.load(tmp_path)
        [item] = read_items([ROW | {"diet": "vegan"}], manifest.rubrics)
        assert fields["criteria"] in manifest.template.render(item)
        assert (item.variables, item.rubric.fingerprint) == ((), hash_json([fields, []]))
        manifest.save(tmp_path)

    manifest.model_copy(update={"rubrics": load_rubrics({"r": fields})}).save(tmp_path)
    assert JudgeManifest.load(tmp_path).rubrics["r"].variable_names == ("diet",)
