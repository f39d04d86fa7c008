"""Write docs/settings.md from the fields of `TrainConfig`: python -m tools.generate_settings_reference"""

import json
from pathlib import Path
from typing import Any

from semidet.augment import AugmentSettings
from semidet.config import sections
from semidet.data import DataSettings

PAGE_PATH = Path(__file__).parents[1] / "docs/settings.md"
SECTIONS = {
    "Inputs": sections.InputSettings,
    "Data": DataSettings,
    "Run": sections.RunSettings,
    "Model": sections.ModelSettings,
    "Optimizer": sections.OptimizerSettings,
    "Semi-supervised training": sections.SemiSupervisedSettings,
    "Augmentation": AugmentSettings,
    "Monitoring": sections.MonitoringSettings,
    "Teachers and generations": sections.SelfTrainingSettings,
}
INTRODUCTION = """\
# Settings

`train` and `crossval` take these settings as `key=value` on the command line, as keyword arguments in Python,
or from a YAML file given as `--config`. Arguments override the file, and an unknown key is an error. `check`
takes only the [data settings](#data), `model`, `image_size`, `tile_size`, `tile_overlap` and `device`.

A setting that is `null` gets the default in its description. The run's `config.yaml` records the values that
were derived from the data and the device.

`python -m tools.generate_settings_reference` generates this page from the schema.
"""
TYPE_NAMES = {"integer": "int", "number": "float", "boolean": "bool", "string": "str", "object": "mapping"}
BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def format_type(schema: dict[str, Any]) -> str:
    """Describe the JSON schema of a field. A field without a type is an input path."""
    if "anyOf" in schema:
        return " or ".join(format_type(option) for option in schema["anyOf"] if option["type"] != "null")
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if "prefixItems" in schema:
        return f"pair of {format_type(schema['prefixItems'][0])}"
    if "items" in schema:
        return f"list of {format_type(schema['items'])}"
    if "type" not in schema:
        return "path"
    bounds = [f"{symbol} {schema[key]}" for key, symbol in BOUND_SYMBOLS.items() if key in schema]
    return f"{TYPE_NAMES[schema['type']]} {' and '.join(bounds)}".replace(str(2**63), "2⁶³").rstrip()


def generate_page() -> str:
    lines = [INTRODUCTION]
    for title, section in SECTIONS.items():
        lines += [f"## {title}", "", "| Key | Type | Default | Description |", "|---|---|---|---|"]
        schemas = section.model_json_schema()["properties"]
        for key, field in section.model_fields.items():
            default = json.dumps(field.get_default(call_default_factory=True)).strip('"')
            lines.append(f"| `{key}` | {format_type(schemas[key])} | `{default}` | {field.description} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE_PATH.write_text(generate_page(), "utf-8")
