"""Builds Click's parameters from annotations such as `Annotated[int, Option(min=1)]`.

The annotation is then the only declaration of a parameter's type, for Click and the type checker.
"""

from inspect import Parameter
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import click


class Option:
    """Declares an option. `names` default to the parameter's, and `settings` go to Click."""

    def __init__(
        self, *names: str, min: int | None = None, max: int | None = None, **settings: Any
    ) -> None:
        self.names, self.min, self.max, self.settings = names, min, max, settings


class Argument(Option):
    """Declares a positional argument."""


def build_parameter(name: str, annotation: Any, default: Any) -> click.Parameter:
    """Return the Click parameter for `name: annotation = default`."""
    value_type, declaration = get_args(annotation)
    if get_origin(value_type) in (Union, UnionType):
        [value_type] = [member for member in get_args(value_type) if member is not NoneType]
    is_list, is_required = get_origin(value_type) is list, default is Parameter.empty
    item_type = get_args(value_type)[0] if is_list else value_type
    settings: dict[str, Any] = {"required": is_required}
    if not is_required and default is not None:
        settings["default"] = default
    if item_type is not bool:
        settings["type"] = _select_click_type(item_type, declaration)
    if is_list:
        # Click passes a tuple, which is empty if there was no value.
        settings["callback"] = lambda _context, _parameter, values: list(values) or None
    settings |= declaration.settings
    if isinstance(declaration, Argument):
        metavar = settings.get("metavar", name.upper()) + ("..." if is_list else "")
        settings["metavar"] = metavar if is_required else f"[{metavar}]"
        return click.Argument([name], nargs=-1 if is_list else 1, **settings)
    flag = name.replace("_", "-")
    names = declaration.names or [f"--{flag}/--no-{flag}" if item_type is bool else f"--{flag}"]
    if item_type is bool:
        settings["is_flag"] = True
    else:
        settings.setdefault("show_default", True)
    return click.Option([*names, name], multiple=is_list, show_envvar=True, **settings)


def _select_click_type(item_type: Any, declaration: Option) -> Any:
    if get_origin(item_type) is Literal:
        return click.Choice(get_args(item_type))
    if item_type is Path:
        # Commands report a file that they cannot use, with exit status 1.
        return click.Path(path_type=Path, readable=False)
    if (declaration.min, declaration.max) != (None, None):
        return click.IntRange(declaration.min, declaration.max)
    return item_type
