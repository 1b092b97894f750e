"""Turns the tools of a Responses request into functions: flat ones, custom ones, and those in a namespace."""

from collections import Counter
from typing import Any, Literal

from msgspec import Struct

from ..plan import CUSTOM_INPUT, DeclaredTool
from ..translation import Json, as_object, function_tool, invalid, numbered, read


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _InputFormat(Struct, frozen=True):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Custom(Struct):
    name: str
    description: str | None = None
    format: _InputFormat = _InputFormat()


class _Namespace(Struct):
    name: str
    tools: list[Any]
    description: str = ""


class _Named(Struct):
    name: str
    namespace: str | None = None


class _Allowed(Struct):
    tools: list[Any]
    mode: Literal["auto", "required"] = "auto"


class Toolbox:
    def __init__(self) -> None:
        self.tools: list[Json] = []  # as a chat request has them
        self.skipped: list[str] = []
        self._declared: dict[str, DeclaredTool] = {}  # by the name that the model is shown

    def add(self, tools: list[Any], place: str, namespace: _Namespace | None = None) -> None:
        for given, where in numbered(tools, place):
            tool = as_object(given, where)
            match kind := tool.get("type", "function"):
                case "function":
                    self._add(read(tool.get("function", tool), _Function, where), namespace, is_custom=False)
                case "custom":
                    self._add(_as_function(read(tool, _Custom, where)), namespace, is_custom=True)
                case "namespace" if namespace is None:
                    inner = read(tool, _Namespace, where)
                    self.add(inner.tools, f"{where}.tools", inner)
                case str() if "name" not in tool:  # one of OpenAI's own, such as web_search
                    self.skipped.append(f"tools[type={kind}]")
                case _:
                    raise invalid(where, f"has the type {str(kind)[:40]!r}, where function or custom is expected")

    @staticmethod
    def called_name(name: str, namespace: str | None) -> str:
        """Return the name under which the model knows a tool."""
        return f"{namespace.rstrip('_')}__{name}" if namespace else name

    def by_called_name(self) -> dict[str, DeclaredTool]:
        """Return the tools by the names that the model may call. Prompts leave out namespaces, so it may too."""
        counts = Counter(tool.name for tool in self._declared.values())
        return {tool.name: tool for tool in self._declared.values() if counts[tool.name] == 1} | self._declared

    def choice(self, choice: str | Json) -> str | Json:
        """Return `tool_choice` as a chat request has it."""
        if isinstance(choice, str) or choice.get("type") in ("auto", "none", "required") or "function" in choice:
            return choice
        if choice.get("type") != "allowed_tools":
            return self._named(choice, "tool_choice")
        allowed = read(choice, _Allowed, "tool_choice")
        named = [self._named(*each) for each in numbered(allowed.tools, "tool_choice.tools")]
        return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": named}}

    def _named(self, choice: Any, where: str) -> Json:
        if (kind := as_object(choice, where).get("type", "function")) not in ("function", "custom"):
            raise invalid(where, f"asks for {str(kind)[:40]!r}, and this server offers only function and custom tools")
        named = read(choice, _Named, where)
        name = self.called_name(named.name, named.namespace)
        if name not in self._declared:  # perhaps without its namespace
            matches = [shown for shown, tool in self._declared.items() if tool.name == name]
            name = matches[0] if len(matches) == 1 else name
        return {"type": "function", "function": {"name": name}}

    def _add(self, function: _Function, namespace: _Namespace | None, *, is_custom: bool) -> None:
        group, description = namespace.name if namespace else None, function.description
        if namespace and namespace.description and self._is_first_of(namespace):
            description = f"{namespace.description}\n\n{description or ''}".rstrip()
        name = self.called_name(function.name, group)
        self.tools.append(function_tool(name, description, function.parameters, function.strict))
        self._declared[name] = DeclaredTool(function.name, group, is_custom)

    def _is_first_of(self, namespace: _Namespace) -> bool:
        """A namespace's description is shown once, with its first tool."""
        return not self._declared or next(reversed(self._declared.values())).namespace != namespace.name


def _as_function(tool: _Custom) -> _Function:
    """Open models are trained only on functions, so a tool that takes raw text becomes one with a single argument."""
    text, form = {"type": "string", "description": "The tool's input, as plain text."}, tool.format
    if form.definition and form.syntax == "regex":
        text["pattern"] = f"^(?:{form.definition})$"
    elif form.definition:
        text["description"] += f" It must follow this Lark grammar:\n{form.definition}"
    return _Function(
        tool.name, tool.description, {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
    )
