"""Turns those of vLLM's flags that mean one of our options into it. Each returns whether it has set anything."""

from argparse import Namespace
from typing import Any

from launcher import flag_values

_QUIET_LEVELS = ("warning", "error", "critical")


def rope_scaling(value: Any, arguments: Namespace) -> bool:
    return _override(arguments, "rope_scaling", _object(value))


def rope_theta(value: str, arguments: Namespace) -> bool:
    return _override(arguments, "rope_theta", flag_values.number(value))


def structured_outputs(value: Any, arguments: Namespace) -> bool:
    """Every backend enforces the same grammar, so `backend` changes nothing."""
    return _take(_object(value), arguments, {"reasoning_parser": "reasoning_parser"}, "backend", "disable_fallback")


def logging_config(value: Any, arguments: Namespace) -> bool:
    settings = {name: each.lower() if isinstance(each, str) else each for name, each in _object(value).items()}
    options = {"log_level": "log_level", "formatter": "log_format"}
    return _take(settings, arguments, options, "configure_logging", "pylogging_config_file")


def media(value: Any, arguments: Namespace) -> bool:
    return _take(_object(value), arguments, {}, "video", "audio")


def uvicorn_log_level(value: str, arguments: Namespace) -> bool:
    if is_quiet := value.lower() in _QUIET_LEVELS:
        arguments.disable_access_log = True
    return is_quiet


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else flag_values.mapping(value)


def _override(arguments: Namespace, name: str, value: Any) -> bool:
    if (arguments.hf_overrides or {}).get(name, value) != value:
        raise ValueError(f"--hf-overrides has another {name}. Give only one of them.")
    arguments.hf_overrides = {name: value} | (arguments.hf_overrides or {})
    return True


def _take(settings: dict[str, Any], arguments: Namespace, options: dict[str, str], *harmless: str) -> bool:
    """Set the option that each key maps to. Refuse any other key that is switched on, unless it is harmless."""
    if others := [name for name, value in settings.items() if value and name not in (*options, *harmless)]:
        raise ValueError(f"Leave out {', '.join(others)}; it may hold only {', '.join([*options, *harmless])}.")
    taken = {option: settings[name] for name, option in options.items() if settings.get(name)}
    vars(arguments).update(taken)
    return bool(taken)
