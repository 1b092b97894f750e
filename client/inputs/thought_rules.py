"""Fits a request to a model that thinks: its markers stay in the text, and the ranks learn where its thought is."""

import functools

import msgspec
from msgspec.structs import replace

from engine_wire.errors import InvalidRequestError
from engine_wire.messages.client_messages import Request
from engine_wire.options.sampling_params import MAX_PRESERVED_TOKENS, SamplingParams
from engine_wire.text.thoughts import Phase, ReasoningFormat, ReasoningPlan, ThoughtRules

from ..parsers.reasoning.formats import tokens_in_markers
from .thought_automaton import BEFORE, FIRST_PLACES, THOUGHT, AutomatonCompiler
from .tokenizer import Tokenizer


class ThoughtRulesBuilder:
    def __init__(self, form: ReasoningFormat, tokenizer: Tokenizer) -> None:
        self._form, self._prompt_bytes = form, tokenizer.prompt_token_bytes
        vocabulary = tokenizer.vocabulary
        special = {piece.decode(errors="replace"): each for each, piece in vocabulary.special_bytes.items()}
        self._preserved_ids = {special[token] for token in tokens_in_markers(form, special)}
        pieces = dict(enumerate(vocabulary.token_bytes))
        pieces |= {each: vocabulary.special_bytes[each] for each in self._preserved_ids}
        compiler = AutomatonCompiler(form, pieces, {*special.values(), *tokenizer.control_ids.values()})
        compile_for = functools.cache(lambda header: msgspec.msgpack.encode(compiler.compile(forces_header=header)))
        self._automata = {header: compile_for(header and form.has_channels) for header in (False, True)}
        signs = ("<|channel|>", "<|message|>", "<|end|>") if form.has_channels else (*form.starts, *form.ends)
        by_id = (f"<[{tokenizer.control_ids[each]}]>" for each in signs if each in tokenizer.control_ids)
        self._signs = [*signs, *by_id]  # that a constraint describes the thought

    def apply(self, request: Request, plan: ReasoningPlan | None) -> Request:
        """Return the request with its plan and rules. One with no plan is no chat."""
        params = request.params
        has_budget = params.thinking_token_budget not in (None, -1)
        if plan:
            preserved = tuple(sorted(self._preserved_ids.union(params.preserved_token_ids or ())))
            if len(preserved) > MAX_PRESERVED_TOKENS:
                message = f"preserved_token_ids and the markers are over {MAX_PRESERVED_TOKENS} tokens, the limit"
                raise InvalidRequestError(message, "preserved_token_ids")
            request = replace(request, params=replace(params, preserved_token_ids=preserved or None), reasoning=plan)
        if not (has_budget or params.guide_field):
            return request
        phase = plan.phase if plan else self._phase_after(request.prompt_token_ids)
        is_due = phase in ("may_think", "opened") or (phase == "thinking" and plan is not None)
        delays_grammar = is_due and params.guide_field is not None and not self._describes_thought(params)
        if phase == "answering" or not (has_budget or delays_grammar):
            return request
        first_state = FIRST_PLACES.index(THOUGHT if phase in ("opened", "thinking") else BEFORE)
        thought = ThoughtRules(self._automata[not _is_for_tools(params)], first_state, delays_grammar)
        return replace(request, rules=replace(request.rules, thought=thought))

    def _phase_after(self, token_ids: tuple[int, ...]) -> Phase:
        """Read a prompt that is no chat. A constraint waits for a thought only if the prompt ends by opening one."""
        text = b"".join(map(self._prompt_bytes.__getitem__, token_ids)).decode(errors="replace")
        start, end = (max(map(text.rfind, markers)) for markers in (self._form.starts, self._form.ends))
        if start <= end:
            return "closed"
        return "opened" if text.rstrip().endswith(self._form.starts) else "thinking"

    def _describes_thought(self, params: SamplingParams) -> bool:
        """Return whether the constraint spells a marker itself, and so is meant for the whole output."""
        grammar = None if _is_for_tools(params) else params.guided_grammar
        unescaped = (each.replace("\\", "") for each in (params.guided_regex, grammar) if each)
        texts = [*(params.guided_choice or ()), *unescaped]
        return any(sign in text for text in texts for sign in self._signs)


def _is_for_tools(params: SamplingParams) -> bool:
    """Return whether the constraint is a SchemaGrammar, which writes any header itself."""
    return (params.guided_grammar or "").startswith("{")
