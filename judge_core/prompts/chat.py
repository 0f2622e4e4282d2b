"""Applies a model's chat template to a user turn and the start of the reply."""

import re
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from judge_core.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some chat templates print the current date, which would change the prompt every day.
PINNED_DATE = date(2025, 1, 1)
FALLBACK_CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for turn in messages %}{{ turn.content }}"
    "{% if not loop.last %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)
_STRFTIME_CALL = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
OPEN_THINKING_TAG = re.compile(r"<([\w:]*think\w*)>\s*\Z")


class ChatEncoder:
    """Encodes conversations that end inside the model's reply, after any thinking block.

    Args:
        tokenizer: The model's tokenizer.
        system: The system message, if any.
        use_generation_prompt: Start the reply with the template's generation prompt if a
            completed reply starts differently, as Gemma 4's omits its empty thinking block.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, system: str | None, use_generation_prompt: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._system_messages = [] if system is None else [{"role": "system", "content": system}]
        self._use_generation_prompt = use_generation_prompt
        source = tokenizer.get_chat_template() if tokenizer.chat_template else None
        self._source = _STRFTIME_CALL.sub(
            lambda call: repr(PINNED_DATE.strftime(call[2])), source or FALLBACK_CHAT_TEMPLATE
        )

    def encode(self, exchanges: Sequence[tuple[str, str]]) -> list[list[int]]:
        """Return the token ids of each pair of a user turn and the start of a reply."""
        # A response that appears in many pairs is tokenized once.
        unique = list(dict.fromkeys(exchanges))
        if not unique:
            return []
        chats = [self._build_messages(*exchange) for exchange in unique]
        if self._generation_source:
            chats = [[*chat[:-2], chat[-2] | {"reply": chat[-1]["content"]}] for chat in chats]
            encoded = self._tokenize_chats(
                chats, self._generation_source, add_generation_prompt=True
            )
        else:
            encoded = self._tokenize_chats(chats, self._source, continue_final_message=True)
        tokens_by_exchange = dict(zip(unique, encoded, strict=True))
        return [list(tokens_by_exchange[exchange]) for exchange in exchanges]

    @cached_property
    def end_of_turn_id(self) -> int:
        """The control token that ends a reply."""
        chat = self._build_messages("?", "!")
        complete_ids = self._tokenize_chats(chat, self._source)
        open_ids = self._tokenize_chats(chat, self._source, continue_final_message=True)
        added_tokens = self._tokenizer.added_tokens_decoder
        for token in complete_ids[len(open_ids) :]:
            if token in added_tokens and added_tokens[token].content.strip():
                return token
        return self._tokenizer.eos_token_id

    @cached_property
    def _generation_source(self) -> str | None:
        """A template that appends the last message's `reply` to the generation prompt.

        None if continuing a completed reply already includes the generation prompt.
        """
        if not self._use_generation_prompt:
            return None
        chat = self._build_messages("?", "!")
        prompt = self._apply_template(
            chat[:-1], self._source, tokenize=False, add_generation_prompt=True
        )
        continued = self._apply_template(
            chat, self._source, tokenize=False, continue_final_message=True
        )
        if continued.startswith(prompt.rstrip()):
            return None
        open_tag = OPEN_THINKING_TAG.search(prompt)
        closing_text = f"\n</{open_tag[1]}>\n\n" if open_tag else ""
        # Jinja drops a template's final newline.
        return self._source.removesuffix("\n") + f"{{{{ {closing_text!r} ~ messages[-1].reply }}}}"

    def _build_messages(self, text: str, reply: str) -> list[dict[str, str]]:
        turns = [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        return self._system_messages + turns

    def _tokenize_chats(self, chats: list[Any], source: str, **options: bool) -> list[Any]:
        return self._apply_template(
            chats,
            source,
            sanitize_control_tokens=True,
            return_dict=False,
            tokenizer_kwargs={"verbose": False, "return_attention_mask": False},
            **options,
        )

    def _apply_template(self, chats: list[Any], source: str, **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                chats, chat_template=source, enable_thinking=False, **options
            )
        except TemplateError as error:
            raise InputError(f"The model's chat template rejects the prompt: {error}") from error
