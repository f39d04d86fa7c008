"""Parse and validate settings from YAML files and `key=value` pairs."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from semidet.config.yaml_loader import NULL_PATTERN, TEXT_KEYS, SettingsLoader
from semidet.errors import UserError
from semidet.utils.foreign_names import translate_foreign_name
from semidet.utils.text import quote_text

MAX_LISTED_KEYS = 16
# On the command line a later value overrides an earlier one, but for these keys that would drop an input.
UNREPEATABLE_KEYS = frozenset(
    {"labeled", "unlabeled", "val", "images", "pool_sample", "teacher", "unflipped"}
    | {"class_map", "ignore_classes"}
)


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` pairs. Values are YAML, as in `scale=[0.5,2]`, except for a single path or name."""
    values: dict[str, Any] = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        if not separator:
            raise UserError(
                f"{quote_text(pair)} is not a setting. "
                "Write key=value, and repeat an option such as `unlabeled` "
                "for each of its values."
            )
        if (key := key.strip()) in values and key in UNREPEATABLE_KEYS:
            raise UserError(
                f"{key} is given twice. Keep one, or give a list such as {key}=[a,b] if it takes several."
            )
        is_yaml = text[:1] + text[-1:] in ("[]", '""', "''") or bool(NULL_PATTERN.match(text))
        is_yaml = is_yaml or key == "class_map"  # braces in any other text are part of a name
        values[key] = text if key in TEXT_KEYS and not is_yaml else _parse_yaml(text, pair, key)
    return values


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the settings in the YAML file at `path`, without validating them."""
    try:
        values = _parse_yaml(path.read_bytes(), str(path)) or {}
    except OSError as error:
        raise UserError(f"The config {path} can't be read ({error.strerror}). Check the path.") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} holds {values!r:.60}. It must hold one `key: value` per line.")
    return values


def validate_settings[Schema: BaseModel](schema: type[Schema], values: Mapping[str, Any]) -> Schema:
    """Return `values` as an instance of `schema`.

    Raises:
        UserError: With one line for each unknown or invalid key.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        lines: dict[str, str] = {}
        for detail in error.errors():
            key = str(detail["loc"][0]) if detail["loc"] else ""
            reason = detail["msg"].removeprefix("Value error, ")
            if detail["type"] in ("extra_forbidden", "invalid_key"):
                lines[key] = f"There is no setting {key!r}. {_suggest_key(key, schema)}"
            else:
                lines.setdefault(key, f"{key}={values.get(key)!r:.80}: {reason}." if key else f"{reason}.")
        raise UserError(*lines.values()) from None


def _suggest_key(key: str, schema: type[BaseModel]) -> str:
    # Other tools use nested keys and unabbreviated names.
    normalized_key = key.lower().rpartition(".")[2].replace("learning_rate", "lr").replace("epochs", "steps")
    names = schema.model_fields
    if alternatives := [name for name in translate_foreign_name(key) if name in names]:
        return f"Use {' or '.join(map(repr, alternatives))}."
    # A small schema is listed in full unless a key is similar. A large one always gets a suggestion.
    cutoff = 0.6 if len(names) <= MAX_LISTED_KEYS else 0
    close_matches = difflib.get_close_matches(normalized_key, names, n=1, cutoff=cutoff)
    return (
        f"The nearest is {close_matches[0]!r}."
        if close_matches
        else f"This command takes only {', '.join(names)}."
    )


def _parse_yaml(text: str | bytes, source: str, key: str | None = None) -> Any:
    try:
        return SettingsLoader(text).load_value(key)
    except RecursionError:
        raise UserError(
            f"{source:.200} is nested too deeply. Remove the extra brackets or indentation."
        ) from None
    except (
        yaml.YAMLError,
        ValueError,
        KeyError,
    ) as error:  # Tags such as `!!int a` raise the last two.
        raise UserError(
            f"{source} is not valid YAML: {' '.join(str(error).split())}. Fix the syntax."
        ) from error
