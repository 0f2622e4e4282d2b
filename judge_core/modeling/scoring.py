"""A forward pass that applies the output head only where logits are used."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


class ScoringModule(nn.Module):
    """Runs the decoder of `model`, then the label columns of its output head in float32.

    In bfloat16, the logits of two labels can round to the same value.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.uses_full_logits = False
        """Call the whole model instead, if it has a logit transformation that is unknown here."""
        config = model.config.get_text_config()
        self._softcap = getattr(config, "final_logit_softcapping", None)
        multiplier = getattr(config, "logit_scale", None) or 1  # Cohere
        self._logit_scale = multiplier / (getattr(config, "logits_scaling", None) or 1)  # Granite

    def forward(
        self,
        inputs: dict[str, Any] | Tensor,
        label_indices: Tensor,
        label_ids: Tensor,
        target_indices: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the float32 logits of `label_ids`, and those of the whole vocabulary.

        Args:
            inputs: The decoder's arguments, or its output if that is already computed.
            label_indices: Indices into the flattened output, for the logits of `label_ids`.
            label_ids: Token ids.
            target_indices: Indices into the flattened output, for the whole vocabulary's logits.
        """
        if isinstance(inputs, Tensor):
            hidden = inputs.flatten(0, 1)
        elif self.uses_full_logits:
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1)
            target_logits = None if target_indices is None else logits[target_indices].float()
            return logits[label_indices[:, None], label_ids].float(), target_logits
        else:
            outputs = self.model.get_decoder()(**inputs, use_cache=False)
            hidden = outputs.last_hidden_state.flatten(0, 1)
        head = self.model.get_output_embeddings()
        label_logits = self._transform_logits(
            _project_labels(head, hidden[label_indices].float(), label_ids)
        )
        if target_indices is None:
            return label_logits, None
        return label_logits, self._transform_logits(head(hidden[target_indices]).float())

    def _transform_logits(self, logits: Tensor) -> Tensor:
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        return torch.tanh(logits / self._softcap) * self._softcap if self._softcap else logits


def _project_labels(head: Any, hidden: Tensor, label_ids: Tensor) -> Tensor:
    """Return the columns `label_ids` of `head(hidden)`. `head` may be a LoRA layer."""
    bias = None if head.bias is None else head.bias[label_ids].float()
    logits = nn.functional.linear(hidden, head.weight[label_ids].float(), bias)
    if hasattr(head, "lora_A") and not head.disable_adapters:
        for name in head.lora_A.keys() & head.active_adapters:
            down, up = head.lora_A[name].weight, head.lora_B[name].weight[label_ids]
            logits = logits + hidden @ down.float().T @ up.float().T * head.scaling[name]
    return logits
