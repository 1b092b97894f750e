"""Applies the chat template, with control tokens escaped and no message dropped."""

import contextlib
import inspect
import re
import secrets
from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from typing import Any

import jinja2

from engine_wire.errors import InvalidRequestError, StartupError
from engine_wire.text.thoughts import ReasoningPlan

from ...parsers.tools.call_format import CallFormat
from ...parsers.tools.formats.hermes import HERMES
from ..images.sources import Source
from .contents import text_of
from .control_tokens import MARK, ControlTokens, Escaper, unmarked
from .encoder import PromptEncoder
from .messages import Chat, TemplateInput, as_json, check_repeats, read_chat, read_messages
from .probes import probe
from .renderer import Options, Renderer
from .rewrites import Rewrite, rewritten
from .thinking import Thinking, phase_within
from .tracing import Trace

_IMAGE = secrets.token_hex()  # stands for an image until the text around it has been escaped
_END_OF_CHAT = f"{secrets.randbits(64):020}"  # digits pass through every filter unchanged


class ChatTemplate:
    """Immutable, so threads may share it."""

    def __init__(
        self,
        wrapper: Any,
        template: str | None,
        tool_call_parser: str,
        placeholder: str = "",
        *,
        reasoning_parser: str = "auto",
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`wrapper` is the transformers tokenizer, `template` overrides its own, and `placeholder` marks an image.

        `defaults` are the template's variables where a chat does not set them.
        """
        if template is not None:
            wrapper.chat_template = template
            _check_syntax(wrapper)
        self._exists = bool(wrapper.chat_template)
        self._placeholder = placeholder
        self._reserved = {"messages", "conversations", *inspect.signature(wrapper.apply_chat_template).parameters}
        self._renderer = Renderer(wrapper, placeholder)
        self._traits = probe(self._renderer, tool_call_parser)
        self._tokens = ControlTokens(wrapper.backend_tokenizer.get_added_tokens_decoder(), placeholder)
        self._escaper = Escaper(self._tokens, self._traits.plain_prompt)
        self.encoder = PromptEncoder(wrapper, self._tokens)
        self.call_format = self._traits.call_format
        self._thinking = Thinking(self._renderer, wrapper.get_added_vocab(), reasoning_parser)
        self.reasoning_format, self.may_think = self._thinking.form, self._thinking.may_think
        self._defaults: Mapping[str, Any] = {}
        if defaults:
            self._adopt_defaults(defaults)

    def images_in(self, chat: Chat) -> list[Source]:
        sources = []

        def note(part: Mapping[str, Any], where: str) -> str:
            sources.append(Source.of_part(part, where, chat.may_name_files))
            return ""

        if self._placeholder:
            read_messages(chat.messages, note)
        return sources

    def render(self, chat: Chat, check_length: Callable[[int], None] = lambda _: None) -> str:
        """Return the prompt for `encoder`. It has escape marks only if the caller's text contains a control token.

        `check_length` may reject a character count. It gets a lower bound before any costly work, then the total.
        """
        if not self._exists:
            message = "This model has no chat template. Send a prompt instead of messages, or use --chat-template."
            raise InvalidRequestError(message, "messages")
        chat = replace(chat, chat_template_kwargs=self._variables(chat))
        plain_options, form = self._options(chat), self.call_format or HERMES
        given = read_chat(chat, (lambda *_: _IMAGE) if self._placeholder else None)
        plain = self._with_placeholders(given)
        check_length(sum(len(each["content"].strip()) for each in plain.messages if each["role"] != "assistant"))

        escaped, options = self._escaper.escape(given, plain_options)
        escaped = self._with_placeholders(escaped)
        trace = Trace(escaped, call_text_is_reasoning=self._traits.call_text_is_reasoning)
        rewrites = self._renderer.find_rewrites(trace, options, form, self._traits.rewrites, Rewrite)
        fitted = rewritten(escaped, rewrites, form)
        check_repeats(as_json(fitted.tools, "tools"), "tools", fitted.messages)  # rewrites may have added user turns
        self._check_image_order(escaped, rewrites, form)
        prompt = self._renderer.render(fitted, options)

        if (escaped, options) != (plain, plain_options) and not self._tokens.are_spelled_in(prompt):
            # The marks were needless, and may have hidden a switch such as <no_think> from the template.
            prompt = unmarked(prompt)
            with contextlib.suppress(InvalidRequestError):
                exact = self._renderer.render(rewritten(plain, rewrites, form), plain_options)
                if exact != prompt and self._escaper.turn_tokens_in(exact) == self._escaper.turn_tokens_in(prompt):
                    prompt = exact
        prompt += chat.response_prefix
        check_length(len(prompt) - len(MARK) * prompt.count(MARK))
        return prompt

    def plan_reasoning(self, chat: Chat, prompt: str) -> ReasoningPlan | None:
        """Return how to find the thought in the reply to a chat, of which `render` has made `prompt`."""
        if (form := self.reasoning_format) is None:
            return None
        *earlier, last = chat.messages
        text = text_of(last.get("content"), on_image=lambda *_: "")
        if chat.continue_final_message and text.strip():
            return ReasoningPlan(form, phase_within(form, text + chat.response_prefix))
        ending, markers = prompt.removesuffix(chat.response_prefix).rstrip(), (*form.starts, *form.ends)
        is_plain = ending.endswith(markers) and not text.rstrip().endswith(markers)
        if not (is_plain or chat.continue_final_message) and any(each in ending for each in markers):
            # Only a marker that the template wrote after the last message counts, and none in a caller's text.
            tagged = {**last, "content": text + _END_OF_CHAT}
            ending = self.render(replace(chat, messages=[*earlier, tagged], response_prefix=""))
            ending = ending.rpartition(_END_OF_CHAT)[2]
        elif chat.continue_final_message and not ending.endswith((*markers, form.answer_start or markers[0])):
            ending = ""
        phase = self._thinking.phase_after(ending, self._variables(chat))
        if chat.response_prefix:
            opening = form.starts[0] if phase in ("opened", "thinking") else ""
            phase = phase_within(form, opening + chat.response_prefix)
        return ReasoningPlan(form, phase)

    def _check_image_order(self, given: TemplateInput, rewrites: Set[Rewrite], form: CallFormat) -> None:
        """Images fill their placeholders in the order sent, so no rewrite may move one past another."""
        if not (mark := self._placeholder) or Rewrite.ONE_CALL_A_TURN not in rewrites:
            return
        numbered = [
            each | {"content": f"{mark}{n}" * (mark in each["content"])} for n, each in enumerate(given.messages)
        ]
        moved = rewritten(replace(given, messages=numbered), rewrites, form).messages
        order = [int(n) for each in moved for n in re.findall(rf"{re.escape(mark)}(\d+)", each["content"])]
        if order != sorted(order):
            message = (
                "This chat template pairs results with calls by position. Send those with images in the calls' order."
            )
            raise InvalidRequestError(message, "messages")

    def _variables(self, chat: Chat) -> dict[str, Any]:
        return self._thinking.variables(self._defaults, chat.chat_template_kwargs or {})

    def _adopt_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Take the defaults, unless a chat that works without them would fail."""
        sample = Chat([{"role": "user", "content": "sample question"}])
        with contextlib.suppress(InvalidRequestError):
            self.render(sample)
            try:
                self.render(replace(sample, chat_template_kwargs=defaults))
            except InvalidRequestError as error:
                raise StartupError(f"--default-chat-template-kwargs cannot be used. {error}") from None
        self._defaults = defaults

    def _options(self, chat: Chat) -> Options:
        if chat.continue_final_message and chat.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt are both true, and only one can be"
            raise InvalidRequestError(message, "continue_final_message")
        variables = {name: value for name, value in (chat.chat_template_kwargs or {}).items() if name != "documents"}
        if reserved := sorted(self._reserved.intersection(variables)):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs")
        return variables | {
            "add_generation_prompt": chat.add_generation_prompt is not False and not chat.continue_final_message,
            "continue_final_message": bool(chat.continue_final_message),
        }

    def _with_placeholders(self, given: TemplateInput) -> TemplateInput:
        if not self._placeholder:
            return given
        messages = [each | {"content": each["content"].replace(_IMAGE, self._placeholder)} for each in given.messages]
        return replace(given, messages=messages)


def _check_syntax(wrapper: Any) -> None:
    try:
        wrapper.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"--chat-template has an error in line {error.lineno}: {error.message}") from None
    except Exception:  # the template may only reject this sample
        return
