"""MT-Bench and Chatbot Arena votes."""

import re

from judge_core.datasets.conversations import split_shared_prefix
from judge_core.datasets.formats.base import PREFERENCE_RUBRICS, ForeignFormat, drop_columns
from judge_core.datasets.messages import Conversation, parse_conversation
from judge_core.datasets.values import Row, parse_list, parse_name

_LABEL_BY_WINNER_COLUMN = {"winner_model_a": "A", "winner_model_b": "B", "winner_tie": "tie"}


def _convert_conversations(row: Row) -> list[Row]:
    conversations = [parse_conversation(parse_list(row[f"conversation_{side}"])) for side in "ab"]
    # A vote on turn 1 was cast without seeing turn 2.
    if re.fullmatch(r"[1-9]\d{0,8}", turn := parse_name(row.get("turn")) or ""):
        conversations = [c[: 2 * int(turn) + (c[0].role == "system")] for c in conversations]
    fields = drop_columns(row, "conversation_[ab]|judge") | _build_pair(*conversations)
    if "judge" in row:
        fields["rater"] = parse_name(row["judge"]) or ""
        if re.search("gpt|claude", fields["rater"], re.IGNORECASE):
            fields.setdefault("label_source", "model")
    return [fields]


def _convert_flat_row(row: Row) -> list[Row]:
    """Convert a list of prompts, a list of responses for each side, and a one-hot winner."""
    conversations = []
    for side in "ab":
        responses = parse_list(row[f"response_{side}"]) or [""]
        messages = [
            {"role": role, "content": text or ""}
            for exchange in zip(parse_list(row["prompt"]), responses, strict=False)
            for role, text in zip(("user", "assistant"), exchange, strict=True)
        ]
        conversations.append(parse_conversation(messages))
    winners = [
        label
        for column, label in _LABEL_BY_WINNER_COLUMN.items()
        if str(parse_name(row[column])).lower() in ("1", "1.0", "true")
    ]
    fields = drop_columns(row, "prompt|winner_.*") | _build_pair(*conversations)
    return [fields | {"label": "+".join(winners)}]


def _build_pair(first: Conversation, second: Conversation) -> Row:
    prompt, response_a, response_b = split_shared_prefix(first, second)
    return {
        "input": prompt if isinstance(prompt, str) else list(prompt),
        "response_a": response_a,
        "response_b": response_b,
    }


FORMATS = (
    ForeignFormat(
        "Chatbot Arena",
        {"conversation_a", "conversation_b"}.issubset,
        _convert_conversations,
        default_rubrics=PREFERENCE_RUBRICS,
    ),
    ForeignFormat(
        "Chatbot Arena",
        {"prompt", "response_a", "response_b", *_LABEL_BY_WINNER_COLUMN}.issubset,
        _convert_flat_row,
        default_rubrics=PREFERENCE_RUBRICS,
    ),
)
