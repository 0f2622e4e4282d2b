"""The timed rows: samples of the public data sets, and synthetic rows of other shapes."""

import random
from collections import defaultdict
from dataclasses import dataclass, replace

from judge_core.prompts.renderer import Renderer
from judge_core.prompts.template import PromptTemplate
from judge_serve import Example, Item, load_rubrics, read_examples

WORDS = ("the", "response", "rubric", "is", "one", "of", "by", "to", "you", "never", "text")


@dataclass
class Workload:
    name: str
    examples: list[Example]

    @property
    def title(self):
        return f"{len(self.examples):,} {self.name}"

    @property
    def items(self):
        return [example.item for example in self.examples]

    @property
    def rubrics(self):
        return {item.rubric.name: item.rubric for item in self.items}

    def build_renderer(self, weights, pairs_alone=True):
        """Return the renderer of a judge fitted on these rows."""
        template = PromptTemplate.for_tuning(pairs_alone)
        return Renderer.for_model(weights, template, self.rubrics.values())


def sample_workloads(directory, *row_counts, max_characters=None):
    """Return disjoint samples of whole groups from `directory`, with at least `row_counts` rows.

    Rows with a response of more than `max_characters` are excluded.
    """
    groups = defaultdict(list)
    rubrics = load_rubrics(directory / "rubrics.yaml")
    for example in read_examples(directory / "train.jsonl", rubrics):
        if not max_characters or max(map(len, example.item.responses)) <= max_characters:
            groups[example.item.group].append(replace(example, feedback=None))
    remaining_groups = list(groups.values())
    random.Random(0).shuffle(remaining_groups)
    workloads = [Workload(directory.name, []) for _ in row_counts]
    for workload, row_count in zip(workloads, row_counts, strict=True):
        while remaining_groups and len(workload.examples) < row_count:
            workload.examples += remaining_groups.pop()
    return workloads


def build_synthetic_workload(
    name, input_count, input_words, responses_per_input, response_words, rubric_count=1
):
    """Generate rows of random words, each about a token. Text lengths vary by 25%."""
    rng = random.Random(0)
    definition = {"kind": "pass_fail", "criteria": "The response is correct and complete."}
    rubrics = load_rubrics({f"rule{index}": definition for index in range(rubric_count)})

    def generate_text(word_count):
        return " ".join(rng.choices(WORDS, k=round(word_count * rng.uniform(0.75, 1.25))))

    rows = [
        {"input": request, "response": generate_text(response_words)}
        for request in [generate_text(input_words) for _ in range(input_count)]
        for _ in range(responses_per_input)
    ]
    examples = [
        Example(item=Item(id=str(index), rubric=rubric, **row), label=rng.choice(rubric.labels))
        for index, row in enumerate(rows)
        for rubric in rubrics.values()
    ]
    return Workload(name, examples)
