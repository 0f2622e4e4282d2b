import pytest

from judge_core.errors import InputError
from judge_core.schema.rubric import load_rubrics


def load_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    return load_rubrics(tmp_path / "r.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_levels_named_yes_and_no_are_text(tmp_path, encoding):
    text = (
        "q:\r\n  kind: choice\r\n  criteria: Café?\r\n  levels: {yes: It is., no: It is not.}\r\n"
    )
    rubric = load_text(tmp_path, text, encoding)["q"]
    assert (rubric.labels, rubric.criteria) == (("yes", "no"), "Café?")


def test_all_errors_are_listed_together(tmp_path):
    with pytest.raises(InputError) as error_info:
        load_text(
            tmp_path,
            "a: {kind: score, criteria: c, levels: {7: x}}\n"
            "b: {kind: choice, criteria: c}\n"
            "c: {kind: pass_fail, critera: c}\n",
        )
    message = str(error_info.value)
    assert all(
        part in message for part in ("3 problems", "'7' is not", "needs `levels`", "critera")
    )


def test_a_repeated_name_is_not_silently_dropped(tmp_path):
    with pytest.raises(InputError, match="'a' repeats"):
        load_text(tmp_path, "a: {kind: pass_fail, criteria: c}\n" * 2)


def test_merge_keys_inherit_fields_that_are_not_overridden(tmp_path):
    rubrics = load_text(
        tmp_path,
        "a: &a {kind: score, criteria: A, scale: [0, 3]}\n"
        "b: &b {kind: score, criteria: B, scale: [1, 7]}\n"
        "c: {criteria: C, <<: [*a, *b]}\n",
    )
    assert (rubrics["c"].criteria, rubrics["c"].scale) == ("C", (0, 3))


ALIAS_BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]\n" for level in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIAS_BOMB, "aliases expanded"),
        ("a: &a [*a]", "nesting"),
        ("a: " + "[" * 50 + "]" * 50, "nesting"),
        ("a: " + "[" * 1000 + "]" * 1000, "nesting"),
        ("a: {? [b] : 1}", "key must be a string"),
        ("a: {<<: text}", "takes mappings"),
        (r'a: "\UFFFFFFFF"', "not valid YAML"),
        ("a: {kind: rule, pattern: 'a{e<1'}", "not a regular expression"),
        ("a: {kind: rule, pattern: '((a{999}){999}){999}'}", "repetitions"),
        ("a: {kind: score, criteria: c, levels: {1.5: x}}", "double the scale"),
    ],
    ids=range(10),
)
def test_malformed_files_raise_input_errors(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_text(tmp_path, text)


def test_surrogate_escapes_are_decoded(tmp_path):
    rubrics = load_text(tmp_path, r'a: {kind: pass_fail, criteria: "\ud83d\ude00 \ud83d"}')
    assert rubrics["a"].criteria == "\U0001f600 \ufffd"


def test_augmentations_are_stored_but_not_fingerprinted():
    fields = {"kind": "pass_fail", "criteria": "c"}
    rubric = load_rubrics({"a": fields | {"augmentations": ["tone"]}})["a"]
    assert rubric.to_dict()["augmentations"] == ["tone"]
    assert rubric.fingerprint == load_rubrics({"a": fields})["a"].fingerprint
