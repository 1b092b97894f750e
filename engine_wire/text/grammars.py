"""llguidance setup for structured output, shared by the client's grammar checker and the ranks."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from engine_wire.model.spec import ModelSpec
from engine_wire.text.shared_tokenizer import read_tokenizer

MAX_PROBLEM_CHARS = 200
_LIMITS = LLParserLimits(
    step_lexer_fuel=1_000_000,  # the default is too little for a string with three patterns and a length
    verbose_errors=False,  # or an error would quote the output
)


def load_tokenizer(spec: ModelSpec) -> LLTokenizer:
    """Load llguidance's tokenizer, or raise ValueError if it is missing or unreadable."""
    if spec.tokenizer_fd < 0:
        raise ValueError("there is none")
    return LLTokenizer(read_tokenizer(spec.tokenizer_fd).decode(), eos_token=list(spec.eos_token_ids) or None)


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Create a grammar matcher. An invalid grammar does not raise: `matcher_error` returns the error."""
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


def matcher_error(matcher: LLMatcher) -> str:
    error = matcher.get_error().replace("<non-verbose/>", "").strip()
    return "no text satisfies it" if error.startswith("NoExtension") else error[:MAX_PROBLEM_CHARS]
