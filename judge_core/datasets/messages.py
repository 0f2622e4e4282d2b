"""Conversion of OpenAI, Anthropic, LangChain and ShareGPT messages to plain-text turns."""

import re
from typing import Any

from judge_core.datasets.decoding import decode_container
from judge_core.datasets.values import Row, parse_dict, parse_list, parse_name, parse_text, to_json
from judge_core.errors import InputError
from judge_core.schema.rubric import Message

Conversation = tuple[Message, ...]

_TOOL_CALL_PREFIX = "[tool call] "
_ROLE_ALIASES = {"human": "user", **dict.fromkeys(["gpt", "ai", "bot", "model"], "assistant")}
_LANGCHAIN_ROLES = ("human", "ai", "system", "tool")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking", "redacted_thinking")
_MEDIA_TYPE = re.compile("image|audio|video|file|document")


def is_message(value: Any) -> bool:
    """Return whether `value` is a chat message or an item of OpenAI's Responses API."""
    if not isinstance(value, dict):
        return isinstance(value, Message)
    fields = _unwrap_langchain(value)
    if "role" in fields or "from" in fields:
        return not fields.keys().isdisjoint(["content", "value", "tool_calls", "function_call"])
    return str(fields.get("type")).endswith(("_call", "_call_output", "reasoning"))


def is_text_part(value: Any) -> bool:
    """Return whether `value` is a content part such as {"type": "text", "text": "..."}."""
    return isinstance(value, dict) and value.get("type") in _TEXT_PART_TYPES and "text" in value


def has_tool_calls(content: str | Conversation) -> bool:
    """Return whether `content` is a conversation in which a tool is called."""
    return isinstance(content, tuple) and any(_TOOL_CALL_PREFIX in t.content for t in content)


def parse_conversation(messages: list[Any]) -> Conversation:
    """Return `messages` as turns, with tool calls and results as text and without reasoning.

    Raises:
        InputError: `messages` is empty, malformed, or holds an image or a file.
    """
    builder = _ConversationBuilder()
    for message in messages:
        builder.add_message(message)
    if not builder.turns:
        raise InputError("the conversation is empty. Add at least one message.")
    return tuple(builder.turns)


def format_content(content: Any) -> str:
    """Return a message's `content`, which is a string or a list of parts, as text."""
    parts = content if isinstance(content, list) else [content]
    return "\n".join(filter(None, map(_format_part, parts)))


def format_tool_definitions(tools: Any) -> str | None:
    """Return the tool definitions in `tools` as text, or None if it holds anything else."""
    entries = parse_list(tools)
    if not (entries and all(isinstance(entry, dict) for entry in entries)):
        return None
    lines = ["Available tools:"]
    for entry in entries:
        tool = parse_dict(entry.get("function")) or entry
        if (name := tool.get("name") or tool.get("type")) is None:
            return None
        lines.append(f"- {name}: {tool.get('description') or ''}".removesuffix(": "))
        if schema := tool.get("parameters") or tool.get("input_schema"):
            lines.append(f"  Parameters: {parse_text(schema)}")
    return "\n".join(lines)


class _ConversationBuilder:
    def __init__(self) -> None:
        self.turns: list[Message] = []
        # The latest batch of parallel calls, by call id.
        self._calls: dict[str | None, str] = {}
        self._has_results = False

    def add_message(self, message: Any) -> None:
        if isinstance(message, Message):
            self.turns.append(message)
            return
        if not is_message(message):
            raise InputError('each message needs the form {"role": "user", "content": "..."}.')
        fields = _unwrap_langchain(message)
        if "role" in fields or "from" in fields:
            self._add_chat_message(fields)
        else:
            self._add_responses_item(fields)

    def _add_chat_message(self, fields: Row) -> None:
        role = (parse_name(fields.get("role", fields.get("from"))) or "").lower()
        content = fields.get("content", fields.get("value"))
        if content is None:
            content = fields.get("refusal")
        calls = parse_list(fields.get("tool_calls") or fields.get("function_call"))
        if not role or (content is None and not calls):
            raise InputError('each message needs the form {"role": "user", "content": "..."}.')
        if role == "tool":
            self._add_result(fields.get("tool_call_id"), content)
            return
        role = _ROLE_ALIASES.get(role, role)
        turn_count, lines = len(self.turns), []
        parts: list[Any] = content if isinstance(content, list) else [content]
        for part in parts:
            part_type = str(part.get("type")) if isinstance(part, dict) else ""
            if part_type == "tool_result":
                self._add_result(part.get("tool_use_id"), part.get("content"), part.get("is_error"))
            elif part_type.endswith("tool_use"):
                # LangChain lists Anthropic's calls both as parts and under `tool_calls`.
                lines += [] if calls else [self._register_call(part)]
            else:
                lines.append(_format_part(part) or "")
        lines += [self._register_call(parse_dict(call)) for call in calls]
        if any(lines) or len(self.turns) == turn_count:
            self.turns.append(Message(role=role, content="\n".join(filter(None, lines))))

    def _add_responses_item(self, fields: Row) -> None:
        item_type = str(fields["type"])
        if item_type.endswith("_call"):
            lines = [self._register_call(fields)]
            if self.turns and self.turns[-1].role == "assistant":
                lines.insert(0, self.turns.pop().content)
            self.turns.append(Message(role="assistant", content="\n".join(filter(None, lines))))
        if (output := fields.get("output", fields.get("results"))) is not None:
            self._add_result(fields.get("call_id"), output)

    def _register_call(self, call: Row) -> str:
        if self._has_results:
            self._calls, self._has_results = {}, False
        function = parse_dict(call.get("function")) or call
        keys = ("arguments", "input", "args", "action", "queries", "code")
        arguments = next((function[key] for key in keys if function.get(key) is not None), "")
        name = function.get("name") or function.get("type")
        text = f"{name}({parse_text(decode_container(arguments))})"
        self._calls[parse_name(call.get("call_id") or call.get("id"))] = text
        return _TOOL_CALL_PREFIX + text

    def _add_result(self, call_id: Any, content: Any, is_error: Any = False) -> None:
        self._has_results = True
        text = "[error] " * bool(is_error) + format_content(content)
        # Results of parallel calls may arrive in any order.
        if len(self._calls) > 1 and (call := self._calls.get(parse_name(call_id))):
            text = f"[result of {call}] {text}"
        self.turns.append(Message(role="tool", content=text))


def _unwrap_langchain(message: Row) -> Row:
    """Return a LangChain message, serialized in any of its three forms, with a `role`."""
    if "role" in message:
        return message
    match message:
        case {"lc": _, "id": [*_, str(class_name)], "kwargs": dict(fields)}:
            role = class_name.removesuffix("Chunk").removesuffix("Message")
            return message if role == class_name else {"role": role} | fields
        case {"type": role, "data": dict(fields)} if role in _LANGCHAIN_ROLES:
            return {"role": role} | fields
        case {"type": role} if role in _LANGCHAIN_ROLES:
            return {"role": role} | message
    return message


def _format_part(part: Any) -> str | None:
    if not isinstance(part, dict):
        return parse_text(part)
    if part.get("type") in _REASONING_TYPES:
        return None
    if _MEDIA_TYPE.search(str(part.get("type"))):
        raise InputError("a message holds an image or a file. Judges read text only; describe it.")
    if (text := part.get("text", part.get("refusal"))) is not None:
        return parse_text(text)
    return to_json(part)
