"""Rewrites a conversation for a chat template that rejects it or drops part of it. No rewrite loses text."""

import enum
import itertools
import json
from collections.abc import Set

from ...parsers.tools import prompting
from ...parsers.tools.call_format import CallFormat
from ...parsers.tools.prompting import Message
from .messages import REASONING_KEYS, SYSTEM_ROLES, TemplateInput


class Rewrite(enum.Enum):
    """The rewrites, in the order tried. Later ones are further from what the model was trained on."""

    DEVELOPER_AS_SYSTEM = enum.auto()
    TOOL_DEFAULTS = enum.auto()
    EMPTY_TOOL_LIST = enum.auto()  # which also selects the template named tool_use
    LINKED_RESULTS = enum.auto()
    ARGUMENTS_AS_OBJECTS = enum.auto()
    ONE_CALL_A_TURN = enum.auto()
    THOUGHT_AS_CALL_TEXT = enum.auto()
    TEXT_BEFORE_CALLS = enum.auto()
    BARE_THOUGHTS_DROPPED = enum.auto()
    ONE_SYSTEM_MESSAGE = enum.auto()
    ALTERNATING_TURNS = enum.auto()
    SYSTEM_AS_USER = enum.auto()
    DOCUMENTS_AS_TEXT = enum.auto()
    ARGUMENTS_AS_TEXT = enum.auto()  # late, since a template that needs objects fails whatever is added to this
    CALLS_AS_TEXT = enum.auto()
    TOOLS_AS_TEXT = enum.auto()
    RESULTS_AS_TEXT = enum.auto()  # which CALLS_AS_TEXT implies, unless the format has a role for them


def rewritten(given: TemplateInput, rewrites: Set[Rewrite], form: CallFormat) -> TemplateInput:
    messages, tools, documents = given.messages, given.tools, given.documents
    if Rewrite.DEVELOPER_AS_SYSTEM in rewrites:
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    if documents and Rewrite.DOCUMENTS_AS_TEXT in rewrites:
        listing = "\n".join(json.dumps(each, ensure_ascii=False) for each in documents)
        messages, documents = _with_instructions(messages, f"You can use these documents:\n{listing}"), []
    if tools and Rewrite.TOOLS_AS_TEXT in rewrites:
        messages, tools = _with_instructions(messages, prompting.describe_tools(tools, form)), None
    if tools and Rewrite.TOOL_DEFAULTS in rewrites:
        tools = list(map(prompting.with_defaults, tools))
    if Rewrite.EMPTY_TOOL_LIST in rewrites:
        tools = tools or []
    if Rewrite.CALLS_AS_TEXT in rewrites:
        messages = prompting.with_calls_as_text(messages, form)
        if Rewrite.RESULTS_AS_TEXT in rewrites or not form.has_tool_role:
            messages = prompting.with_results_as_text(messages)
    if Rewrite.LINKED_RESULTS in rewrites:
        messages = prompting.with_linked_results(messages, form)
    for name, rewrite in _MESSAGE_REWRITES.items():
        if name in rewrites:
            messages = rewrite(messages)
    return TemplateInput(messages, tools, documents)


def _with_instructions(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] in SYSTEM_ROLES:
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _without_bare_thoughts(messages: list[Message]) -> list[Message]:
    """Drop the turns that were cut off in their thought, for a template that shows none and refuses an empty turn."""
    *earlier, last = messages  # which may be the one to continue
    return [*(each for each in earlier if each["content"] or "tool_calls" in each or not each.get("thinking")), last]


def _with_thoughts_as_call_text(messages: list[Message]) -> list[Message]:
    """Join a thought to the text beside its call, for a template that takes either for the thought and refuses both."""

    def joined(message: Message) -> Message:
        rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        return rest | {"content": f"{message['thinking']}\n\n{message['content']}"}

    return [joined(each) if all(map(each.get, ("tool_calls", "thinking", "content"))) else each for each in messages]


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Join the system messages at the start. Later ones stay in place, so that the prompt's cached prefix holds."""
    leading = list(itertools.takewhile(lambda each: each["role"] in SYSTEM_ROLES, messages))
    first = [_joined(leading) | {"role": "system"}] if leading else []
    return first + _with_system_as_user(messages[len(leading) :])


def _with_system_as_user(messages: list[Message]) -> list[Message]:
    """Make each system message a user turn, joined with the user turns next to it.

    Inside a tool loop it joins the result before it: at a user turn, templates drop the loop's thoughts.
    """
    turns: list[Message] = []
    for _, group in itertools.groupby(messages, lambda each: each["role"] in (*SYSTEM_ROLES, "user")):
        run = list(group)
        are_system = [each["role"] in SYSTEM_ROLES for each in run]
        if all(are_system) and turns and turns[-1]["role"] == "tool":
            turns[-1] = turns[-1] | {"content": _joined([turns[-1], *run])["content"]}
        else:
            turns += [_joined(run) | {"role": "user"}] if any(are_system) else run
    return turns


def _with_alternating_turns(messages: list[Message]) -> list[Message]:
    """Make user and assistant alternate, the user first. As in Mistral's templates, calls and results do not count."""
    turns: list[list[Message]] = []  # the messages of each are joined
    last_role, last = "", -1  # of the latest turn that counts
    for message in messages:
        role = message["role"]
        if role == "assistant" and not last_role:
            last_role, last = "user", len(turns)
            turns.append([{"role": "user", "content": ""}])
        if role in (*SYSTEM_ROLES, "tool") or "tool_calls" in message:
            turns.append([message])
        elif role == last_role and last == len(turns) - 1:
            turns[last].append(message)
        else:
            if role == last_role:  # joining the two would move text past the calls between them
                turns.append([{"role": "assistant" if role == "user" else "user", "content": ""}])
            last_role, last = role, len(turns)
            turns.append([message])
    return list(map(_joined, turns))


def _joined(messages: list[Message]) -> Message:
    return messages[-1] | {"content": "\n\n".join(filter(None, (each["content"] for each in messages)))}


_MESSAGE_REWRITES = {
    Rewrite.ARGUMENTS_AS_OBJECTS: prompting.with_arguments_as_objects,
    Rewrite.ARGUMENTS_AS_TEXT: prompting.with_arguments_as_text,
    Rewrite.THOUGHT_AS_CALL_TEXT: _with_thoughts_as_call_text,
    Rewrite.TEXT_BEFORE_CALLS: prompting.with_text_before_calls,
    Rewrite.ONE_CALL_A_TURN: prompting.with_one_call_a_turn,
    Rewrite.BARE_THOUGHTS_DROPPED: _without_bare_thoughts,
    Rewrite.ONE_SYSTEM_MESSAGE: _with_one_system_message,
    Rewrite.SYSTEM_AS_USER: _with_system_as_user,
    Rewrite.ALTERNATING_TURNS: _with_alternating_turns,
}
