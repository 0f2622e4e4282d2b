"""The training loss."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from judge_core.modeling.model_runner import ForwardOutput
from judge_core.prompts.pointwise import compute_pair_logits
from judge_train.data.tokenization import TrainingSample

ORDINAL_WEIGHT = 4.0


def compute_total_loss(output: ForwardOutput, samples: Sequence[TrainingSample]) -> Tensor:
    """Return the weighted sum of the verdict and critique losses of `samples`.

    A critique's loss in `output` is a mean per token, so its length does not change its weight.
    """
    logits = get_verdict_logits(output, samples)
    label_count = logits.shape[1]
    targets = logits.new_tensor(
        [sample.target + [0.0] * (label_count - len(sample.target)) for sample in samples]
    )
    is_ordinal, verdict_weights, text_weights = logits.new_tensor(
        [[sample.is_ordinal, sample.verdict_weight, sample.text_weight] for sample in samples]
    ).unbind(1)
    verdict_losses = compute_verdict_loss(logits, targets, is_ordinal)
    return verdict_losses @ verdict_weights + output.text_loss @ text_weights


def get_verdict_logits(output: ForwardOutput, samples: Sequence[TrainingSample]) -> Tensor:
    """Return a row of label logits from `output` for each of `samples`.

    A sample of a pointwise pair gets the pair's A, B and tie logits, with its response as A.
    """
    logits = output.label_logits
    indices = [index for index, sample in enumerate(samples) if sample.pair_offset]
    if not indices:
        return logits
    index_by_row = {sample.row_index: index for index, sample in enumerate(samples)}
    other_indices = [index_by_row[samples[i].row_index + samples[i].pair_offset] for i in indices]
    log_odds = [logits[rows, 0] - logits[rows, 1] for rows in (indices, other_indices)]
    pair_logits = torch.stack(compute_pair_logits(log_odds[0] - log_odds[1]), dim=1)
    pair_logits[[len(samples[index].target) < 3 for index in indices], 2] = -torch.inf
    logits = pad(logits, (0, max(0, 3 - logits.shape[1])), value=-torch.inf).clone()
    logits[indices, :3] = pair_logits
    return logits


def compute_verdict_loss(logits: Tensor, targets: Tensor, is_ordinal: Tensor) -> Tensor:
    """Return each row's cross-entropy, plus the ranked probability score if it is ordinal.

    The ranked probability score grows with the distance between predicted and target labels.
    Both terms are proper scoring rules, so minimizing them preserves calibration.

    Args:
        logits: `[rows, labels]`, padded with -inf.
        targets: `[rows, labels]` target distributions, padded with 0.
        is_ordinal: `[rows]`, 1 for a score rubric and 0 otherwise.
    """
    is_padding = logits.isneginf()
    log_probs = logits.masked_fill(is_padding, -1e9).log_softmax(-1)
    cross_entropy = -(targets * log_probs).sum(-1)
    squared_cdf_error = (log_probs.exp() - targets).cumsum(-1).square().sum(-1)
    threshold_count = torch.clamp((~is_padding).sum(-1) - 1, min=1)
    return cross_entropy + ORDINAL_WEIGHT * is_ordinal * squared_cdf_error / threshold_count
