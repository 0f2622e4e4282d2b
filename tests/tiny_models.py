"""Tiny models with random weights, and a tokenizer for them."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from judge_core.prompts.template import PromptTemplate
from tests.fakes import RUBRICS, make_item

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
}
ARCHITECTURES = {
    "llama": SIZES,
    "qwen3": SIZES,
    "mistral": SIZES | {"sliding_window": 8},
    "gemma2": SIZES
    | {"sliding_window": 8, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2, "initializer_range": 0.1}
    | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    # A convolution layer and an attention layer.
    "lfm2": SIZES | {"layer_types": ["conv", "full_attention"]},
}


@cache
def _train_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    )
    backend.decoder = decoders.ByteLevel()
    texts = [PromptTemplate().render(make_item(name)) for name in RUBRICS]
    texts += ["Verdict: pass fail tie complies refuses partial Feedback: good bad answer user"]
    texts += [" A B C D E F G H I J K L assistant"]
    trainer = trainers.BpeTrainer(
        vocab_size=640,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend.to_str()


def build_tiny_tokenizer(chat_template=CHATML):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_train_tokenizer()),
        eos_token="<|im_end|>",
        chat_template=chat_template,
    )


def build_tiny_model(architecture="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=640,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=None,
        **ARCHITECTURES.get(architecture, SIZES) | overrides,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_tiny_model(directory, architecture="llama", seed=0, dtype=torch.float32, **overrides):
    transformers.logging.disable_progress_bar()
    build_tiny_model(architecture, seed, **overrides).to(dtype).save_pretrained(directory)
    build_tiny_tokenizer().save_pretrained(directory)
    return directory


def save_solvable_model(directory, architecture="llama"):
    """Save a model that, like a pretrained one, has small residual updates and large logits."""
    overrides = {"num_hidden_layers": 6, "num_attention_heads": 4, "tie_word_embeddings": False}
    if architecture == "gemma2":
        overrides |= {
            "sliding_window": 64,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        }
    model = build_tiny_model(architecture, initializer_range=0.05, **overrides)
    with torch.no_grad():
        model.get_input_embeddings().weight *= 20
        model.get_output_embeddings().weight *= 20
    model.save_pretrained(save_tiny_model(directory, architecture))
    return directory
