"""Decorators that expand a function's `**` parameter in its signature and docstring, so that `help()` lists it."""

import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Mapping
from typing import Any

from nin_keras.config.settings import OPTIONS, TYPES

Parameter = inspect.Parameter


def expand_settings_signature[Function: Callable[..., Any]](group: str | None = None) -> Callable[[Function], Function]:
    """Return a decorator that expands `**settings` to the fields of `Settings`, or to those in `group`."""
    parameters, descriptions = [], {}
    for name, option in OPTIONS.items():
        if group in (None, option.group):
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=TYPES[name] | None))
            choices = f" One of: {', '.join(option.choices)}." if option.choices else ""
            descriptions[name] = f"{option.help[0].upper()}{option.help[1:]}.{choices}"
    return lambda function: _expand_signature(function, parameters, descriptions)


def expand_forwarded_signature[Function: Callable[..., Any]](
    target: Callable[..., Any], without: Collection[str] = (), **defaults: Any
) -> Callable[[Function], Function]:
    """Return a decorator that expands `**options` to the parameters of `target`.

    Args:
        target: The function that the options are forwarded to.
        without: The parameters of `target` to omit.
        **defaults: The default values that differ from those of `target`.
    """
    parameters = [
        parameter.replace(kind=Parameter.KEYWORD_ONLY, default=defaults.get(name, parameter.default))
        for name, parameter in inspect.signature(target).parameters.items()
        if name not in without
    ]
    descriptions = _parse_argument_descriptions(inspect.getdoc(target) or "")
    return lambda function: _expand_signature(function, parameters, descriptions)


def check_keywords(function: Callable[..., Any], options: Mapping[str, Any]) -> None:
    """Raise `TypeError` if `options` has a key that is not in the expanded signature of `function`.

    The error names `function`, and not the target that it forwards its options to.
    """
    if unexpected := sorted(options.keys() - inspect.signature(function).parameters.keys()):
        raise TypeError(f"{function.__name__}() got an unexpected keyword argument {unexpected[0]!r}")


def _parse_argument_descriptions(docstring: str) -> dict[str, str]:
    """Return the entries of a Google-style `docstring` by argument name, each as one line."""
    entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", docstring, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def _expand_signature(function: Any, parameters: list[Parameter], descriptions: Mapping[str, str]) -> Any:
    """Replace the `**` parameter of `function` with `parameters`, and its docstring line with their `descriptions`."""
    method: Any = function.__init__ if inspect.isclass(function) else function
    signature = inspect.signature(method)
    *declared_parameters, variadic_parameter = signature.parameters.values()
    added_parameters = [parameter for parameter in parameters if parameter.name not in signature.parameters]
    all_parameters = [*declared_parameters, *added_parameters]
    method.__signature__ = signature.replace(parameters=all_parameters)
    if docstring := inspect.getdoc(function):  # `python -OO` strips docstrings
        documented_names = _parse_argument_descriptions(docstring).keys()
        undocumented_names = [parameter.name for parameter in all_parameters if parameter.name not in documented_names]
        entries = [
            textwrap.fill(f"{name}: {descriptions[name]}", 110, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for name in undocumented_names
            if name in descriptions
        ]
        variadic_line_pattern = rf"^    \*\*{variadic_parameter.name}: .*"
        function.__doc__ = re.sub(variadic_line_pattern, lambda _: "\n".join(entries), docstring, flags=re.MULTILINE)
    return function
