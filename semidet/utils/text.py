"""Formatting and escaping of counts, lists and user-supplied text in messages."""

import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import SupportsInt

AGREEMENT_CAVEAT = "Agreement, not accuracy: {images:,} of {of:,} images are model-labelled."


class _ValueRepr(reprlib.Repr):
    def repr_str(self, x: str, level: int) -> str:
        if len(x) > self.maxstring:
            half_length = (self.maxstring - len(self.fillvalue)) // 2
            x = x[:half_length] + self.fillvalue + x[-half_length:]
        return quote_text(x)


_TRUNCATING_REPR = _ValueRepr(maxstring=80, maxother=80, maxlevel=2)


def format_count(count: SupportsInt, noun: str) -> str:
    """Return `count` with `noun` in the right number: '1 box', '1,200 boxes'."""
    suffix = "" if int(count) == 1 else "es" if noun.endswith(("s", "x")) else "s"
    return f"{int(count):,} {noun}{suffix}"


def format_list(names: Collection[object], limit: int = 5) -> str:
    """Join the first `limit` of `names`: 'a, b, c and 7 more'."""
    omitted_count = len(names) - limit
    return ", ".join(map(str, islice(names, limit))) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )


def format_repairs(repairs: Mapping[str, int]) -> list[str]:
    return [f"Repaired: {reason}: {count:,}." for reason, count in repairs.items()]


def quote_text(text: str) -> str:
    """Quote a user's name or path. Unlike `repr`, this keeps joiners, no-break spaces and backslashes."""
    return f"'{escape_controls(text)}'"


def format_value(value: object) -> str:
    """Format a user-supplied `value`, truncated in length and depth. Strings go through `quote_text`."""
    return _TRUNCATING_REPR.repr(value)


def format_names(names: Sequence[str], limit: int = 20) -> str:
    """Apply `format_list` to user-supplied `names`, quoted and with control characters escaped."""
    return format_list(list(map(quote_text, names)), limit)


# C0 and C1 controls, line and paragraph separators, bidirectional overrides and isolates, surrogates (bytes
# of a file name that are not UTF-8), and the noncharacters that XML forbids. `str.isprintable` is too
# strict: it also rejects the joiners and no-break spaces of ordinary text.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_controls(text: str) -> str:
    """Return `text` as one line, with each control character replaced by its Python escape sequence.

    A user's name then cannot send terminal commands or start a new line.
    """
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_lines(text: str) -> str:
    """Apply `escape_controls` to each line of `text`, and keep the line breaks."""
    return "\n".join(map(escape_controls, text.split("\n")))
