"""Tiny random checkpoints with the architecture and chat format of popular base models."""

import json
from dataclasses import dataclass, field
from importlib.metadata import distribution

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny_models import SIZES, build_tiny_tokenizer

TEXT_CONFIG = SIZES | {"vocab_size": 704, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
VISION_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
}
SLIDING = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}


@dataclass
class ChatFormat:
    """A published chat template, which TRL bundles, and the prompt that it should give.

    Attributes:
        suffix: What is expected between the user's text and the verdict cue.
        end_of_turn: The token that ends a reply, if that is not the end-of-sequence token.
    """

    template_name: str
    control_tokens: str
    suffix: str
    end_of_turn: str | None = None

    def read_template(self):
        path = distribution("trl").locate_file(f"trl/chat_templates/{self.template_name}.jinja")
        return path.read_text(encoding="utf-8")


def build_chatml(template_name, thinking_block="<think>\n\n</think>\n\n"):
    suffix = f"<|im_end|>\n<|im_start|>assistant\n{thinking_block}"
    return ChatFormat(template_name, "<think> </think>", suffix)


def build_gemma4_chat(template_name, thinking_block):
    tokens, suffix = "<|turn> <turn|> <|channel> <channel|>", "<turn|>\n<|turn>model\n"
    return ChatFormat(template_name, tokens, suffix + thinking_block, "<turn|>")


LLAMA_CHAT = ChatFormat(
    "llama3_1",
    "<|start_header_id|> <|end_header_id|> <|eot_id|>",
    "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    "<|eot_id|>",
)
GEMMA3_CHAT = ChatFormat(
    "gemma3",
    "<start_of_turn> <end_of_turn>",
    "<end_of_turn>\n<start_of_turn>model\n",
    "<end_of_turn>",
)
MISTRAL_CHAT = ChatFormat("mistral_nemo", "[INST] [/INST]", "[/INST]")
PHI_CHAT = ChatFormat(
    "phi4_mini", "<|user|> <|assistant|> <|end|>", "<|end|><|assistant|>", "<|end|>"
)
HARMONY_CHAT = ChatFormat(
    "gptoss",
    "<|start|> <|message|> <|channel|> <|end|> <|return|>",
    "<|end|><|start|>assistant<|channel|>final<|message|>",
    "<|return|>",
)
GLM_CHAT = ChatFormat(
    "glm4moe",
    "[gMASK] <sop> <|user|> <|assistant|> <think> </think>",
    "/nothink<|assistant|>\n<think></think>\n",
)


@dataclass
class Family:
    model_type: str
    chat: ChatFormat
    text_config: dict = field(default_factory=dict)
    vision_config: dict | None = None
    quantization: str | None = None


GEMMA4_CONFIG = SLIDING | {"global_head_dim": 64, "final_logit_softcapping": 30.0}
FAMILIES = {
    "qwen3": Family(
        "qwen3", build_chatml("qwen3_instruct_2507", ""), {"tie_word_embeddings": True}
    ),
    "qwen3_moe": Family(
        "qwen3_moe", build_chatml("qwen3_thinking_2507"), EXPERTS | {"num_experts": 4}
    ),
    "qwen3_5": Family(
        "qwen3_5",
        build_chatml("qwen3_5_think"),
        {"layer_types": ["linear_attention", "full_attention"]}
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
        {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1},
    ),
    "llama": Family("llama", LLAMA_CHAT),
    "llama_4bit": Family("llama", LLAMA_CHAT, quantization="bitsandbytes"),
    "gemma3": Family("gemma3", GEMMA3_CHAT, SLIDING, VISION_CONFIG),
    "gemma4": Family(
        "gemma4",
        build_gemma4_chat("gemma4_v10", "<|channel>thought\n<channel|>"),
        GEMMA4_CONFIG | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True},
        VISION_CONFIG | {"num_key_value_heads": 1, "position_embedding_size": 8},
    ),
    "gemma4_shared_kv": Family(
        "gemma4_text",
        build_gemma4_chat("gemma4_v5", ""),
        GEMMA4_CONFIG
        | {"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2}
        | {"num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 704},
    ),
    "mistral3": Family("mistral3", MISTRAL_CHAT, {"sliding_window": None}, VISION_CONFIG),
    "ministral_fp8": Family("mistral", MISTRAL_CHAT, quantization="fp8"),
    "phi": Family("phi3", PHI_CHAT, {"original_max_position_embeddings": 1024}),
    "smollm3": Family(
        "smollm3", build_chatml("smollm3_v2", "<think>\n\n</think>\n"), {"no_rope_layers": [1, 0]}
    ),
    "gpt_oss": Family(
        "gpt_oss",
        HARMONY_CHAT,
        SLIDING
        | {"num_local_experts": 4, "num_experts_per_tok": 2}
        | {"max_position_embeddings": 131_072},
        quantization="mxfp4",
    ),
    "glm4_moe": Family(
        "glm4_moe", GLM_CHAT, EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 0}
    ),
}


def save_family_model(directory, family):
    settings, auto_class = TEXT_CONFIG | family.text_config, transformers.AutoModelForCausalLM
    if family.vision_config:
        settings = {"text_config": settings, "vision_config": dict(family.vision_config)}
        auto_class = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(family.model_type, **settings)
    auto_class.from_config(config).save_pretrained(directory)
    tokenizer = build_tiny_tokenizer(family.chat.read_template())
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_tokens(family.chat.control_tokens.split(), special_tokens=True)
    tokenizer.save_pretrained(directory)
    if family.vision_config:
        (directory / "processor_config.json").write_text("{}")
    if family.quantization == "bitsandbytes":
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        quantized = auto_class.from_pretrained(directory, quantization_config=config)
        quantized.save_pretrained(directory / "4bit")
        tokenizer.save_pretrained(directory / "4bit")
        return directory / "4bit"
    if family.quantization:
        quantize_checkpoint(directory, family.quantization)
    return directory


def quantize_checkpoint(directory, method):
    """Rewrite the checkpoint in the format `method`, whose quantizers need a GPU."""
    path, tensors = directory / "model.safetensors", {}
    for name, tensor in load_file(path).items():
        if method == "fp8" and name.endswith("_proj.weight"):
            tensors[name] = (tensor * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((1, 1), 1 / 64)
        elif method == "mxfp4" and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            expert_count, in_features, out_features = tensor.shape
            shape = (expert_count, out_features, in_features // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full(shape, 122, dtype=torch.uint8)
        else:
            tensors[name] = tensor.clone()
    save_file(tensors, directory / "quantized.safetensors", {"format": "pt"})
    (directory / "quantized.safetensors").replace(path)
    config = json.loads((directory / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method}
    (directory / "config.json").write_text(json.dumps(config))
