"""Unwrapping of API payloads, and splitting of conversations into input and response."""

import re
from itertools import takewhile
from typing import Any

from judge_core.datasets.messages import (
    Conversation,
    format_content,
    format_tool_definitions,
    is_message,
    is_text_part,
    parse_conversation,
)
from judge_core.schema.rubric import Message

Content = str | Conversation

_SYSTEM_ROLES = ("system", "developer")
_ROLE_PREFIX = re.compile(r"(?<=\n)(?=(?:system|developer|user|assistant|tool): )")


def unwrap_payload(value: Any) -> Content | None:
    """Return the text or conversation in a message, an API request or an API response.

    Returns None if the shape of `value` is not recognized.
    """
    match value:
        case str():
            return value
        case [first, *_] if is_message(first):
            return parse_conversation(value)
        case [_, *_] if all(map(is_text_part, value)):
            return format_content(value)
        case [list(batch)]:
            return unwrap_payload(batch)
        case _ if is_message(value):
            return parse_conversation([value])
        case {"messages": list(prompt)} | {"model": _, "input": prompt}:
            if (content := unwrap_payload(prompt)) is not None:
                system_prompt = value.get("system") or value.get("instructions")
                content = simplify_conversation(to_conversation(content))
                return prepend_system_turns(content, system_prompt, value.get("tools"))
        case (
            {"choices": [{"message": payload} | {"text": payload, "index": _}, *_]}
            | {"generations": [[{"message": dict(payload)} | {"text": payload}, *_], *_]}
            | {"object": "response", "output": payload}
        ):
            return unwrap_payload(payload)
        case {"args": [payload], "kwargs": dict(keywords)} if not keywords:
            return unwrap_payload(payload)
    return None


def to_conversation(content: Content | None, role: str = "user") -> Conversation:
    """Return `content` as turns; a string becomes a single turn by `role`."""
    if isinstance(content, tuple):
        return content
    return (Message(role=role, content=content),) if content else ()


def simplify_conversation(turns: Conversation) -> Content:
    """Return a single user turn as its text, no turns as "", and other `turns` unchanged."""
    if len(turns) == 1 and turns[0].role == "user":
        return turns[0].content
    return turns or ""


def prepend_prompt(prompt: Content | None, content: Content | None) -> Content:
    """Return `content` preceded by those turns of `prompt` that it does not repeat."""
    prefix, turns = to_conversation(prompt), to_conversation(content)
    prefix_keys, keys = ([(t.role, t.content.strip()) for t in part] for part in (prefix, turns))
    if set(prefix_keys) <= set(keys):
        return simplify_conversation(turns)
    overlap = next(
        length
        for length in range(min(len(prefix), len(turns)), -1, -1)
        if prefix_keys[len(prefix) - length :] == keys[:length]
    )
    return simplify_conversation(prefix + turns[overlap:])


def prepend_system_turns(content: Content, system_prompt: Any, tools: Any) -> Content:
    """Return `content` preceded by a system turn each for `system_prompt` and `tools`."""
    turns = to_conversation(content)
    system_turns = tuple(
        turn
        for text in (format_content(system_prompt), format_tool_definitions(tools))
        if text and text.strip() and (turn := Message(role="system", content=text)) not in turns
    )
    return system_turns + turns if system_turns else content


def strip_prompt(response: Conversation, prompt: Content) -> Conversation:
    """Return `response` without leading turns that repeat `prompt`, as agent states do."""
    turns = to_conversation(prompt)
    for prefix in (turns, tuple(turn for turn in turns if turn.role not in _SYSTEM_ROLES)):
        if len(response) > len(prefix) and response[: len(prefix)] == prefix:
            return response[len(prefix) :]
    return response


def format_response(response: Content) -> str:
    """Return a single turn's content, or several turns as a `role: content` transcript.

    A line that would look like the start of a turn is escaped with a backslash.
    """
    if isinstance(response, str):
        return response
    if len(response) == 1:
        return response[0].content
    return "\n\n".join(f"{t.role}: {_ROLE_PREFIX.sub(r'\\', t.content)}" for t in response)


def split_at_first_response(turns: Conversation) -> tuple[Content, Conversation]:
    """Return the turns before the first assistant turn, and all other `turns`."""
    prompt = tuple(takewhile(lambda turn: turn.role != "assistant", turns))
    return simplify_conversation(prompt), turns[len(prompt) :]


def split_shared_prefix(first: Conversation, second: Conversation) -> tuple[Content, str, str]:
    """Return the turns that both conversations start with, and each continuation as text."""
    length = 0
    while length < min(len(first), len(second)) - 1 and first[length] == second[length]:
        length += 1
    prefix = simplify_conversation(first[:length])
    return prefix, format_response(first[length:]), format_response(second[length:])
