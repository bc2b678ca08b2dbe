"""Rewrites an API error about a field, such as `requests[0].max_runtime`, to name the option."""

import re
from collections.abc import Generator, Mapping
from contextlib import contextmanager

from ..wire.errors import ClewError

# The field path that starts an error, without the indexes of a batch and of its only request.
_LEADING_FIELD = re.compile(r"(?:\[\d+\]\.)?(?:requests\[0\]\.)?([^\s:]+): ")
_QUOTED_FIELD = re.compile(r"`(\w+)`")
_LIST_INDEX = re.compile(r"\[\d+\]")


@contextmanager
def rename_fields(options: Mapping[str, str]) -> Generator[None]:
    """In a `ClewError` raised inside, replace each field in `options` by its option.

    A key that ends in a dot also matches the fields below it: with `{"capacity.": "--resources"}`,
    `capacity.cpu: ...` becomes `--resources cpu: ...`.
    """
    try:
        yield
    except ClewError as error:
        error.detail = _rewrite_detail(error.detail, options)
        error.args = (error.detail,)
        raise


def get_field(detail: str) -> str | None:
    """Return the field path that the error message `detail` starts with, without list indexes."""
    match = _LEADING_FIELD.match(detail)
    return _LIST_INDEX.sub("", match[1]) if match else None


def _rewrite_detail(detail: str, options: Mapping[str, str]) -> str:
    field = get_field(detail) or ""
    parent, _, key = field.partition(".")
    if field in options:
        option = options[field]
    elif f"{parent}." in options:
        option = f"{options[f'{parent}.']} {key}".rstrip()
    else:
        return detail
    problem = _QUOTED_FIELD.sub(lambda m: options.get(m[1], m[0]), detail.partition(": ")[2])
    return f"{option}: {problem}"
