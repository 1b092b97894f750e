"""A process that turns a constraint into a grammar, and tries it out before any rank has to.

Compiling runs native code on a caller's input: a long enough chain of rules overflows its stack. So each try is
made in a child of its own, with limits on time and memory. Questions and answers are lines of JSON on stdin.
"""

import contextlib
import json
import os
import resource
import signal
import socket
from typing import Any, BinaryIO, NoReturn

import msgspec
from llguidance import LLMatcher, LLTokenizer, gbnf_to_lark

from client.grammar_link import JSON_LAYOUT, MAX_COMPILE_S, Verdict
from engine_wire.grammars import MAX_PROBLEM_CHARS, load_tokenizer, new_matcher, problem_of
from engine_wire.model_spec import ModelSpec
from engine_wire.processes import become_child, die_with

_MAX_EXTRA_BYTES = 2**30


def main() -> None:
    spec = become_child("lockstep-guides", ModelSpec)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    tokenizer: LLTokenizer | Verdict
    try:
        tokenizer = load_tokenizer(spec)
    except (ValueError, OSError) as error:
        tokenizer = Verdict(problem=f"llguidance cannot use this model's tokenizer: {error}"[:MAX_PROBLEM_CHARS])
    # A dying client hangs up a moment before the kernel kills us.
    with contextlib.suppress(ConnectionError), socket.socket(fileno=0).makefile("rwb") as link:
        for line in link:
            verdict = tokenizer if isinstance(tokenizer, Verdict) else _ask_a_child(tokenizer, line)
            link.write(msgspec.json.encode(verdict) + b"\n")
            link.flush()


def _ask_a_child(tokenizer: LLTokenizer, question: bytes) -> Verdict:
    (reader, writer), parent = os.pipe(), os.getpid()
    with open(reader, "rb") as incoming, open(writer, "wb") as outgoing:
        if not (pid := os.fork()):
            _answer(parent, tokenizer, question, outgoing)
        outgoing.close()
        answer = incoming.read()
    match os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        case 0:
            return msgspec.json.decode(answer, type=Verdict)
        case code if code == -signal.SIGPROF:
            return Verdict(problem=f"it takes over the limit of {MAX_COMPILE_S:g} s")
        case _:
            return Verdict(problem="it is too deep or too large for the compiler")


def _answer(parent: int, tokenizer: LLTokenizer, question: bytes, outgoing: BinaryIO) -> NoReturn:
    try:
        die_with(parent, "lockstep-guide")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a panic would print the caller's text
        with open("/proc/self/statm") as file:
            most_bytes = int(file.read().split()[0]) * resource.getpagesize() + _MAX_EXTRA_BYTES
        if not 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < most_bytes:
            resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_S)
        outgoing.write(msgspec.json.encode(_try_out(tokenizer, *msgspec.json.decode(question))))
        outgoing.flush()
        os._exit(0)
    finally:
        os._exit(1)


def _try_out(tokenizer: LLTokenizer, field: str, guide: Any) -> Verdict:
    try:
        grammar = _grammar_of(field, guide)
    except Exception as error:  # GBNF's converter raises all kinds
        return Verdict(problem=str(error)[:MAX_PROBLEM_CHARS] or type(error).__name__)
    matcher = new_matcher(tokenizer, grammar)
    matcher.compute_bitmask()
    # A warning says that some part would be approximated or ignored.
    problem = problem_of(matcher) or "; ".join(matcher.get_grammar_warnings())
    return Verdict(problem=problem[:MAX_PROBLEM_CHARS]) if problem else Verdict(grammar)


def _grammar_of(field: str, guide: Any) -> str:
    match field:
        case "guided_json":
            return LLMatcher.grammar_from_json_schema(guide, defaults=JSON_LAYOUT)  # type: ignore[arg-type]
        case "guided_regex":
            return LLMatcher.grammar_from_regex(guide)
        case "guided_choice":  # one lexeme, or each choice would count against the parser's limit on branches
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in guide if choice)
            return f"start: CHOICE{'?' if '' in guide else ''}\nCHOICE: {choices}" if choices else 'start: ""'
        case _:
            return gbnf_to_lark.any_to_lark(guide)


if __name__ == "__main__":
    main()
