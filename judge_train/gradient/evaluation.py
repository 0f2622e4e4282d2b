"""The validation loss that selects a checkpoint."""

from collections import defaultdict

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from judge_core.modeling.model_runner import ModelRunner
from judge_core.schema.calibration import average_orders
from judge_train.calibration import compute_calibrated_loss
from judge_train.data.tokenization import TokenizedDataset, TrainingSample
from judge_train.gradient.distributed import iter_rank_batches
from judge_train.gradient.loss import get_verdict_logits


@torch.no_grad()
def compute_validation_loss(
    model_runner: ModelRunner, dataset: TokenizedDataset, accelerator: Accelerator | None = None
) -> float:
    """Return the calibrated verdict loss plus the weighted critique loss, per example.

    Args:
        model_runner: Runs the model, which is left in eval mode.
        dataset: The validation split.
        accelerator: Shards `dataset` over its ranks, which must all call this function.
    """
    model_runner.forward_pass.module.eval()
    examples = dataset.examples
    samples = dataset.get_samples(range(len(examples)))
    results: list[tuple[TrainingSample, list[float], float]] = []
    for batch in iter_rank_batches(model_runner, samples, accelerator):
        output = model_runner.forward_batch(batch.queries)
        if not batch.is_padding:
            batch_probs = get_verdict_logits(output, batch.samples).softmax(-1).tolist()
            results += zip(batch.samples, batch_probs, output.text_loss.tolist(), strict=True)
    if accelerator:
        results = gather_object(results)

    probs_by_example = defaultdict(list)
    text_loss = 0.0
    for sample, probs, loss in sorted(results, key=lambda result: result[0].row_index):
        text_loss += loss * sample.text_weight / len(examples)
        if sample.is_direct:
            probs_by_example[sample.example_index].append(probs[: len(sample.target)])
    predictions = [average_orders(probs_by_example[index]) for index in range(len(examples))]
    return compute_calibrated_loss(examples, predictions) + text_loss
