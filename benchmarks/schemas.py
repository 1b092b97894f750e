"""Count the JSONSchemaBench schemas that are accepted, and check that their valid instances pass.

    python -m benchmarks.schemas FOLDER

FOLDER is a clone of github.com/guidance-ai/jsonschemabench. Each schema in its data/ goes through the grammar checker
as `guided_json`, once strict and once not. The instances are those that its maskbench/data/ has for the same schemas.
"""

import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

import jsonschema
import msgspec
from llguidance import LLTokenizer

from benchmarks import parser_for
from client.inputs.grammar.checker import compile_query
from client.inputs.grammar.checker_link import CompileResult
from engine_wire.errors import InvalidRequestError
from engine_wire.options.config import EngineConfig
from engine_wire.options.sampling_params import SamplingParams
from engine_wire.text.grammars import load_tokenizer, new_matcher
from tests.support.checkpoints import tokenizer_and_spec

_LATEST = jsonschema.Draft202012Validator
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# The second reads a boolean exclusiveMinimum, as draft 4 does.
_VALIDATORS = (
    _LATEST,
    jsonschema.validators.extend(_LATEST, {name: jsonschema.Draft4Validator.VALIDATORS.get(name) for name in _BOUNDS}),
)


def compile_schema_of(tokenizer: LLTokenizer, schema: Any, *, is_strict: bool) -> CompileResult:
    try:
        guide = SamplingParams.parse({"guided_json": schema}).guided_json
    except InvalidRequestError as error:
        return CompileResult(problem=str(error))
    return compile_query(tokenizer, msgspec.json.encode(("guided_json", guide, is_strict)))


def outcome_of(tokenizer: LLTokenizer, grammar: str, instance: Any, *, is_valid: bool) -> str:
    """Classify an instance. A grammar allows one spelling and property order, so a validator checks rejections."""
    token_ids = tokenizer.tokenize_str(json.dumps(instance, ensure_ascii=False))
    matcher = new_matcher(tokenizer, grammar)
    if matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting():
        return "passed"
    enforced = json.loads(grammar.removeprefix("start: %json "))
    is_allowed = is_valid and any(each(_with_any_of(enforced)).is_valid(instance) for each in _VALIDATORS)
    return "stopped only for their order or spelling" if is_allowed else "stopped"


def _with_any_of(schema: Any) -> Any:
    """Return the schema as llguidance reads it, with oneOf as anyOf."""
    if isinstance(schema, dict):
        renamed = {"oneOf": "anyOf"} if isinstance(schema.get("oneOf"), list) and "anyOf" not in schema else {}
        return {renamed.get(name, name): _with_any_of(value) for name, value in schema.items()}
    return list(map(_with_any_of, schema)) if isinstance(schema, list) else schema


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=EngineConfig().model, help="Only its tokenizer is used.")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="Take only every Nth schema.")
    arguments = parser.parse_args()
    tokenizer = load_tokenizer(tokenizer_and_spec(arguments.model)[1])
    counts: Counter[str] = Counter()
    times_s = []
    for path in sorted(arguments.folder.glob("data/*/*.json"))[:: arguments.every]:
        name, schema = f"{path.parent.name}---{path.name}", json.loads(path.read_bytes())
        start_s = time.perf_counter()
        result = compile_schema_of(tokenizer, schema, is_strict=False)
        times_s.append(time.perf_counter() - start_s)
        if result.grammar is None:
            print(f"{name}: refused: {result.problem}")
            continue
        kind = "in full" if compile_schema_of(tokenizer, schema, is_strict=True).grammar else "in part"
        counts[f"schemas enforced {kind}"] += 1
        cases = arguments.folder / "maskbench/data" / name
        for case in json.loads(cases.read_bytes()).get("tests", ()) if cases.exists() else ():
            outcome = outcome_of(tokenizer, result.grammar, case["data"], is_valid=case["valid"])
            outcome = f"{'valid' if case['valid'] else 'invalid'} instances {outcome}"
            counts[f"schemas enforced {kind}: {outcome}"] += 1
            if outcome == "valid instances stopped" or (outcome, kind) == ("invalid instances passed", "in full"):
                print(f"{name}: enforced {kind}: {outcome}")
    num_accepted = counts["schemas enforced in full"] + counts["schemas enforced in part"]
    print(f"{num_accepted} of {len(times_s)} schemas accepted ({num_accepted / len(times_s):.2%})")
    print(*(f"{count:7} {what}" for what, count in sorted(counts.items())), sep="\n")
    times_s.sort()
    print(*(f"p{n} {times_s[(len(times_s) - 1) * n // 100] * 1000:.0f} ms" for n in (50, 99, 100)), sep=", ")


if __name__ == "__main__":
    main()
