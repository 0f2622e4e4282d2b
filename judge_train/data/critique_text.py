"""Critiques as training text.

Nothing here depends on a critique's language. It matches only the markers of judge formats, the
response names of judge prompts, and the row's own label.
"""

from typing import NamedTuple

import regex

from judge_core.schema.item import Example

SCORE_TOLERANCE = 0.5

# Prometheus ends its feedback with "[RESULT] 4", and MT-Bench with "[[4]]".
_VERDICT_MARKER = regex.compile(
    r"\[RESULT\][ *(]*(?:Response )?(?P<label>[\w-]+(?:\.\d+)?)[*).]*(?=[ \t]*(?:\r?\n|\Z))"
    r"|(?<=\A|\n|\p{Sentence_Terminal} ?)\[\[(?P<label>[AB]|\d+)\]\]\s*\Z"
)
# An ASCII terminator ends a sentence only before a space, and not in the list marker "1.".
_SENTENCE_BOUNDARY = regex.compile(
    r"(?<=\n)"
    r"|(?<=[.!?][\"'\p{Pe}\p{Pf}*]*)(?<!(?:\A|\n) *\d+\.)(?= )"
    r"|(?<=\p{Sentence_Terminal})(?<![.!?])"
)
_LIST_MARKER = regex.compile(r"\A\s*\d+[.)] (?=\S)")
_NUMBER = regex.compile(r"\d+(?:[.,]\d+)?")
# The names in the prompts of PandaLM, MT-Bench and LLMBar.
_FOREIGN_RESPONSE_NAME = regex.compile(
    r"\b(?:[Rr]esponse (?P<name>[12])|Assistant (?P<name>[AB12])|Output \((?P<name>[ab])\))"
    r"(?![\p{Cased}\d]|[.,]\d)"
)
_SIDE_LETTER = regex.compile(r"(?<![\p{Cased}\d])[AB](?![\p{Cased}\d])")
_RESPONSE_NAME = regex.compile(rf"(?<=[Rr]esponse ){_SIDE_LETTER.pattern}")
_TO_LETTERS = str.maketrans("12ab", "ABAB")


class TrainingCritique(NamedTuple):
    """The feedback texts that one presentation order of an example trains on.

    Attributes:
        after: The text that follows the verdict: the whole critique.
        before: The text that precedes the verdict: the critique without the sentences that state
            the label. If empty, the example has no feedback-then-verdict sample.
    """

    after: str
    before: str


def get_training_critiques(example: Example) -> list[TrainingCritique | None]:
    """Return the critique for the original order of `example`, then for the swapped order."""
    rubric, text = example.item.rubric, strip_stated_verdict(example.feedback or "")
    if not text or example.gold_label is None:
        return [None, None]
    if rubric.is_pairwise:
        text = normalize_response_names(text)
    sentences = _SENTENCE_BOUNDARY.split(text)
    reasons = "".join(sentence for sentence in sentences if not _states_label(sentence, example))
    critique = TrainingCritique(text, reasons.strip())
    # "The first one" cannot be recognized in every language, so the rubric has to opt in.
    if rubric.is_pairwise and "mirrored_critiques" in (rubric.augmentations or ()):
        return [critique, _mirror_critique(critique)]
    return [critique, None]


def strip_stated_verdict(text: str) -> str:
    """Return `text` without verdict markers, such as `[RESULT] 4` and a final `[[A]]`."""
    return _VERDICT_MARKER.sub("", text).strip()


def normalize_response_names(text: str) -> str:
    """Replace other judge prompts' response names, such as "Response 1", by this prompt's."""
    return _FOREIGN_RESPONSE_NAME.sub(
        lambda match: f"Response {match['name'].translate(_TO_LETTERS)}", text
    )


def _mirror_critique(critique: TrainingCritique) -> TrainingCritique | None:
    """Swap "Response A" and "Response B"; None if a bare A or B may also name a response."""
    if _SIDE_LETTER.search(_RESPONSE_NAME.sub("", critique.after)):
        return None
    return TrainingCritique(
        *(_RESPONSE_NAME.sub(lambda match: "AB"[match[0] == "A"], text) for text in critique)
    )


def _states_label(sentence: str, example: Example) -> bool:
    labels = {example.gold_label, *example.votes}
    if example.item.rubric.kind == "score":
        numbers = _NUMBER.findall(_LIST_MARKER.sub("", sentence))
        return any(
            abs(float(number.replace(",", ".")) - abs(label)) <= SCORE_TOLERANCE
            for number in numbers
            for label in labels
        )
    for label in labels:
        if example.item.rubric.is_pairwise and label != "tie":
            # Reasons have to name the responses, so only "Winner: B" or a lone "B" is a verdict.
            pattern = rf"(?:\A|[:\uff1a=]|\[\[)\W*(?:Response )?{label}\W*\Z"
        else:
            pattern = rf"(?i)(?<!\p{{Cased}}){regex.escape(label)}(?!\p{{Cased}})"
        if regex.search(pattern, sentence):
            return True
    return False
