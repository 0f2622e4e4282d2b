"""Measure whether a fitted judge's feedback is complete, distinct, relevant and consistent.

    python scripts/benchmarks/feedback_quality.py JUDGE HELD_OUT [--train GOLDEN]

Support: a natural language inference model infers the verdict from the feedback alone. Agreement,
with --train: a TF-IDF classifier, trained on the critiques in GOLDEN, does the same. Relevance:
the TF-IDF cosine of a feedback with its item, against items of other groups. Each is printed beside
the score of shuffled feedback. Verdicts are cached, so a rerun generates nothing.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from transformers import Pipeline, pipeline

from judge_cli.console import log_to_stderr
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubric
from judge_core.schema.verdict import Verdict
from judge_serve import Judge, read_examples
from judge_train.data.critique_text import get_training_critiques, strip_stated_verdict
from judge_train.data.output import round_gold_label

NLI_MODEL = "facebook/bart-large-mnli"

type Results = Sequence[tuple[Item, Verdict]]


def build_hypotheses(rubric: Rubric) -> list[str]:
    """Return a statement for each label of `rubric`."""
    if rubric.is_pairwise:
        outcomes = ["Response A is better.", "Response B is better.", "They are equally good."]
        return outcomes[: len(rubric.labels)]
    if rubric.kind == "pass_fail":
        defaults = {"pass": "The response is good.", "fail": "The response is bad."}
    else:
        defaults = {str(label): f"The response gets {label}." for label in rubric.labels}
    return [rubric.levels.get(label, default) for label, default in defaults.items()]


def format_match_counts(predictions: Sequence[str], verdicts: Sequence[Verdict]) -> str:
    """Count the `predictions` that equal their own verdict's label, and any verdict's label."""
    matches = np.array(predictions)[:, None] == np.array([str(v.label) for v in verdicts])
    return f"{matches.trace()}/{len(verdicts)}; shuffled {matches.mean():.0%}"


def print_support(classifier: Pipeline, results: Results) -> None:
    """Predict each verdict as the label whose statement the feedback entails most."""
    for rubric in dict.fromkeys(item.rubric for item, _ in results):
        labels = dict(zip(build_hypotheses(rubric), map(str, rubric.labels), strict=True))
        verdicts = [verdict for item, verdict in results if item.rubric == rubric]
        texts = [strip_stated_verdict(verdict.feedback or "") for verdict in verdicts]
        predictions = [labels[classifier(text or ".", [*labels])["labels"][0]] for text in texts]
        print(f"supports the verdict ({rubric.name}): {format_match_counts(predictions, verdicts)}")


def print_agreement(train: Sequence[Example], results: Results) -> None:
    """Train one classifier for each label set, since a single rubric may have few rows."""
    samples_by_labels = defaultdict(list)
    for example in train:
        if critique := get_training_critiques(example)[0]:
            sample = critique.after, str(round_gold_label(example))
            samples_by_labels[example.item.rubric.labels].append(sample)
    for labels, samples in samples_by_labels.items():
        texts, gold_labels = zip(*samples, strict=True)
        verdicts = [verdict for item, verdict in results if item.rubric.labels == labels]
        if not verdicts or len(set(gold_labels)) < 2:
            continue
        # One-letter tokens and their case are kept, because they name the responses.
        vectorizer = TfidfVectorizer(token_pattern=r"\w+", ngram_range=(1, 3), lowercase=False)
        classifier = make_pipeline(vectorizer, LogisticRegression(C=10, class_weight="balanced"))
        predictions = classifier.fit(texts, gold_labels).predict(
            [strip_stated_verdict(verdict.feedback or "") for verdict in verdicts]
        )
        counts = format_match_counts(predictions, verdicts)
        print(f"agrees with the verdict ({'/'.join(map(str, labels))}): {counts}")


def compute_relevance(results: Results) -> float:
    """Return how often a feedback is closer to its item than to an item of another group."""
    texts = ["\n".join([item.input_text, *item.context, *item.responses]) for item, _ in results]
    vectorizer = TfidfVectorizer(stop_words="english", sublinear_tf=True).fit(texts)
    feedback_vectors = vectorizer.transform(verdict.feedback for _, verdict in results)
    cosines = (feedback_vectors @ vectorizer.transform(texts).T).toarray()
    groups = np.array([item.group for item, _ in results])
    margins = (cosines.diagonal()[:, None] - cosines)[groups[:, None] != groups]
    return (1 + np.sign(margins).mean()) / 2


def print_metrics(
    classifier: Pipeline,
    items: Sequence[Item],
    verdicts: Sequence[Verdict],
    train: Sequence[Example],
) -> None:
    """Print the metrics of the `verdicts` on `items`."""
    results = [pair for pair in zip(items, verdicts, strict=True) if pair[1].feedback]
    print(f"rows with feedback: {len(results)}/{len(items)} held-out rows")
    if not results:
        return
    complete_count = sum(not (v.details or {}).get("feedback_cut_off") for _, v in results)
    print(f"not truncated: {complete_count}/{len(results)}")
    print(f"distinct: {len({str(v.feedback).casefold() for _, v in results})}/{len(results)}")
    print_support(classifier, results)
    print_agreement(train, results)
    print(f"closer to its item than to another: {compute_relevance(results):.0%}; shuffled 50%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("judge")
    parser.add_argument("held_out")
    parser.add_argument("--train", help="the golden file with the critiques")
    parser.add_argument("--rubrics")
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--feedback", choices=["after", "before"], default="after")
    arguments = parser.parse_args()
    classifier = pipeline("zero-shot-classification", NLI_MODEL, hypothesis_template="{}")
    with Judge.load(arguments.judge, arguments.rubrics, cache=True) as judge:
        items = [example.item for example in read_examples(arguments.held_out, judge.rubrics)]
        if judge.manifest:
            items = [item for item in items if not judge.manifest.seen.has_input(item)]
        items = random.Random(0).sample(items, min(arguments.rows, len(items)))
        train = read_examples(arguments.train, judge.rubrics) if arguments.train else []
        verdicts = judge.judge_all(items, arguments.feedback)
    print_metrics(classifier, items, verdicts, train)


if __name__ == "__main__":
    with log_to_stderr():
        main()
