"""Column name aliases and their normalization."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache


def _build_pair_aliases(letter: str, number: int) -> str:
    nouns = ("response", "output", "answer", "completion", "candidate", "summary", "assistant")
    return " ".join(f"{noun}_{suffix}" for noun in nouns for suffix in (letter, number))


_ALIASES = {
    "id": "item_id example_id sample_id row_id case_id uid uuid",
    "group": "group_id",
    "rubric": "rubric_name criterion",
    "input": "prompt question instruction query request user_input user_message user_prompt "
    "user_query user_question input_text messages conversation conversations",
    "system_prompt": "system_message system_instruction system_instructions",
    "tools": "",
    "context": "contexts retrieved_context retrieved_contexts retrieval_context document "
    "documents passage passages article source_text source_document",
    "reference": "references reference_answer reference_output expected expected_answer "
    "expected_output expected_response golden_answer gold_answer correct_answer ideal_answer "
    "ideal ground_truth",
    "response": "output answer completion reply generation prediction summary actual_output "
    "model_response model_output model_answer llm_response llm_output ai_response bot_response "
    "assistant_response assistant_reply generated_answer generated_text",
    "response_a": _build_pair_aliases("a", 1),
    "response_b": _build_pair_aliases("b", 2),
    "chosen": "chosen_response",
    "rejected": "rejected_response",
    "system": "model generator model_name",
    "system_a": "model_a generator_1",
    "system_b": "model_b generator_2",
    "label": "score rating grade verdict judgment judgement winner preference preferred better "
    "human_label human_score human_rating final_label gold_label pass passed pass_fail "
    "correct is_correct acceptable",
    "labels": "",
    "rater": "annotator reviewer labeler labeller grader rater_id annotator_id reviewer_id "
    "worker_id rater_name",
    "feedback": "critique rationale explanation reason reasoning justification notes note "
    "comments comment",
    "label_source": "",
    "feedback_source": "",
}
FIELDS = tuple(_ALIASES)
ALIASES_BY_FIELD = {field: (field, *aliases.split()) for field, aliases in _ALIASES.items()}
"""Each field's normalized column names, in order of precedence."""
FIELD_BY_ALIAS = {alias: field for field, names in ALIASES_BY_FIELD.items() for alias in names}
RESPONSE_FIELDS = ("response", "response_a", "response_b", "chosen", "rejected")
TEXT_FIELDS = ("input", "context", "reference", *RESPONSE_FIELDS)
ANNOTATION_FIELDS = ("label", "labels", "rater", "feedback", "label_source", "feedback_source")

_RATER_NOUNS = "rater|annotator|annotation|reviewer|labell?er|grader|expert|human"
_RATER_COLUMN = re.compile(
    rf"(({_RATER_NOUNS})_(\d+|[a-z])|(rater|annotator)_[a-z]+)(_(label|score|rating))?"
    r"|(label|rating)_\d+|labels_.+"
)
_RATER_METADATA_COLUMN = re.compile(
    r"(rater|annotator)_(comments?|notes?|feedback|email|count|agreement|confidence|type|role"
    r"|kind|index)"
)


@lru_cache(maxsize=8192)
def normalize_column_name(name: str) -> str:
    """Return `name` in snake case: `Model Answer` and `modelAnswer (text)` give `model_answer`."""
    name = re.sub(r"\((?![ab12]\))[^()]*\)", "", unicodedata.normalize("NFKC", name), flags=re.I)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[a-zA-Z])(?=\d)", "_", name)
    return "_".join(re.findall(r"[^\W_]+", name.casefold()))


def get_field(column: str) -> str | None:
    """Return the field for which `column` is an alias, or None."""
    return FIELD_BY_ALIAS.get(normalize_column_name(column))


def is_rater_column(column: str) -> bool:
    """Return whether `column` holds a single rater's labels, as `annotator_2` does."""
    name = normalize_column_name(column)
    if name in FIELD_BY_ALIAS or _RATER_METADATA_COLUMN.fullmatch(name):
        return False
    return _RATER_COLUMN.fullmatch(name) is not None


def format_names(names: Sequence[str], max_count: int = 25) -> str:
    """Return the first `max_count` of `names`, quoted, for an error message."""
    ellipsis = ", ..." if len(names) > max_count else ""
    return ", ".join(repr(name[:40]) for name in names[:max_count]) + ellipsis
