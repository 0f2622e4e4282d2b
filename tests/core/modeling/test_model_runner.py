"""The runner's batches must equal the model's forward pass on each sequence by itself."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from judge_core.modeling import tree_check
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.types import Query
from tests.tiny_models import ARCHITECTURES, build_tiny_model


def make_queries(with_targets=False):
    rng = random.Random(0)

    def sample_tokens(count):
        return [rng.randrange(2, 600) for _ in range(count)]

    rubric, queries = sample_tokens(20), []
    for _ in range(3):
        request = rubric + sample_tokens(rng.randrange(5, 90))
        for label_ids in [(5, 9), (7, 5, 3), (5, 9)]:
            tokens = request + sample_tokens(rng.randrange(6, 60))
            target_count = 5 if with_targets and label_ids[0] == 7 else 0
            queries.append(Query(tokens, label_ids, range(len(tokens) - target_count, len(tokens))))
    return [*queries, queries[0], Query(queries[1].tokens[:30], (5, 9))]


def compute_reference(model, query):
    """Return the label logits and the text loss of `query` from an unbatched forward pass."""
    tokens = torch.tensor(query.tokens)
    logits = model(tokens[None]).logits[0]
    label_logits = logits[-1, list(query.label_ids)]
    if query.pooled_positions:
        label_logits += logits[list(query.pooled_positions)][:, query.pooled_label_ids].mean(0)
    if not (targets := list(query.target_range)):
        return label_logits, torch.tensor(0.0)
    target_logits = logits[[index - 1 for index in targets]]
    return label_logits, torch.nn.functional.cross_entropy(target_logits, tokens[targets])


def assert_reference_probs(runner, reference, queries):
    for query, probs in zip(queries, runner.compute_label_probs(queries), strict=True):
        expected = compute_reference(reference, query)[0].softmax(-1).tolist()
        assert probs == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_losses_and_gradients_equal_unbatched_passes(architecture):
    reference = build_tiny_model(architecture)
    runner = ModelRunner(copy.deepcopy(reference), batch_tokens=400)
    assert runner.uses_trees == (architecture != "lfm2")
    for batch in runner.build_independent_batches([[q] for q in make_queries(with_targets=True)]):
        output = runner.forward_batch(batch)
        (output.text_loss - output.label_logits.log_softmax(-1)[:, 0]).sum().backward()
        for row, query in enumerate(batch.queries):
            logits, text_loss = compute_reference(reference, query)
            (text_loss - logits.log_softmax(-1)[0]).backward()
            torch.testing.assert_close(output.label_logits[row, : len(logits)], logits)
            torch.testing.assert_close(output.text_loss[row], text_loss)
    for actual, expected in zip(runner.model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kv_cache_between_batches_changes_no_probability(architecture):
    reference = build_tiny_model(architecture)
    runner = ModelRunner(copy.deepcopy(reference), batch_tokens=64)
    assert_reference_probs(runner, reference, make_queries())


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "lfm2"])
def test_pooled_logits_are_added_even_from_a_shared_prefix(architecture):
    reference = build_tiny_model(architecture)
    queries = [
        replace(
            query,
            pooled_positions=tuple(range(22, len(query.tokens) - 2, 3)),
            pooled_label_ids=tuple(token + 100 for token in query.label_ids),
        )
        for query in make_queries()
    ]
    runner = ModelRunner(copy.deepcopy(reference), batch_tokens=64)
    assert_reference_probs(runner, reference, [*queries, make_queries()[2]])


@pytest.mark.parametrize("overrides", [{"logit_scale": 3.0}, {"final_logit_softcapping": 0.5}])
def test_a_misread_logit_transformation_falls_back_to_the_full_logits(overrides):
    reference = build_tiny_model(**overrides)  # Llama ignores these settings.
    assert_reference_probs(ModelRunner(copy.deepcopy(reference)), reference, make_queries()[:2])


def test_the_last_layer_is_computed_only_at_last_tokens():
    runner, queries, token_counts = ModelRunner(build_tiny_model()), make_queries(), []
    projection = runner.model.model.layers[-1].mlp.down_proj
    projection.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].shape[1]))
    runner.compute_label_probs(queries)
    assert sum(token_counts) == len({tuple(query.tokens) for query in queries})


def test_concurrent_calls_give_the_serial_results():
    runner, batches = ModelRunner(build_tiny_model()), [[query] for query in make_queries()] * 2
    expected = [runner.compute_label_probs(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(runner.compute_label_probs, batches)) == expected


def test_a_model_that_runs_a_layer_twice_uses_padded_batches():
    model = build_tiny_model()
    model.model.layers[1] = model.model.layers[0]
    assert not ModelRunner(model).uses_trees


def test_a_hybrid_model_is_detected_even_if_its_layer_types_are_accepted(monkeypatch):
    monkeypatch.setattr(tree_check, "TREE_LAYER_TYPES", {"conv", "full_attention"})
    assert not ModelRunner(build_tiny_model("lfm2")).uses_trees
