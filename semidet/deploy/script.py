"""Generate a standalone module that builds a detector, by extracting definitions from semidet's source."""

import ast
import inspect
from collections.abc import Callable
from importlib import import_module
from pprint import pformat
from typing import Any

from semidet.modeling.build import get_builders
from semidet.modeling.spec import DetectorSpec


def generate_builder_source(spec: DetectorSpec, *functions: Callable[..., Any]) -> str:
    """Return source code that defines `SPEC`, `build(spec)` and `functions` without importing semidet."""
    imports = {"from types import SimpleNamespace"}
    definitions = {"DetectorSpec": "DetectorSpec = SimpleNamespace"}
    outer_builder, inner_builder = get_builders(spec)
    for function in (*functions, inner_builder, outer_builder):
        _collect_definitions(function.__module__, function.__name__, imports, definitions)
    return "\n\n\n".join(
        [
            "\n".join(sorted(imports, key=lambda line: line.split()[1::2])),
            *definitions.values(),
            f"def build(spec):\n    return {outer_builder.__name__}(spec, {inner_builder.__name__}(spec))",
            f"SPEC = DetectorSpec(**{pformat(spec.model_dump(), sort_dicts=False)})\n",
        ]
    )


def _collect_definitions(module: str, name: str, imports: set[str], definitions: dict[str, str]) -> None:
    """Add the definition of `name` in `module` after its dependencies. Locals and builtins add nothing."""
    if name in definitions:
        return
    source = inspect.getsource(import_module(module))
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import) and name in (alias.asname or alias.name for alias in node.names):
            imports.add(ast.unparse(node))
        elif isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            if str(node.module).startswith("semidet."):
                _collect_definitions(str(node.module), name, imports, definitions)
            else:
                imports.add(f"from {node.module} import {name}")
        elif name in (defined_names := _get_defined_names(node)):
            for referenced_name in sorted(
                {child.id for child in ast.walk(node) if isinstance(child, ast.Name)} - defined_names
            ):
                _collect_definitions(module, referenced_name, imports, definitions)
            decorators = "".join(
                f"@{ast.unparse(decorator)}\n" for decorator in getattr(node, "decorator_list", ())
            )
            definitions[name] = decorators + str(ast.get_source_segment(source, node))


def _get_defined_names(statement: ast.stmt) -> set[str]:
    """Return the module-level names that a definition or an assignment binds."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
    return set()
