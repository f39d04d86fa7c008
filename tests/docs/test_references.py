"""The links, paths and names in the documentation exist, and the public losses are documented."""

import pkgutil
import re

import pytest
from typer.main import get_command

import semidet
from semidet.cli import app
from semidet.config.train_config import TrainConfig
from tests.docs import shell
from tests.docs.pages import CODE_SPAN, MANUAL_PAGES, PAGES, ROOT, Page, parse_commands

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.path.stem)


@parametrize_pages
def test_links_resolve(page):
    for link in (link for link in page.links if "://" not in link):
        relative_path, _, anchor = link.partition("#")
        target = page.path.parent / relative_path if relative_path else page.path
        assert target.exists(), link
        assert not anchor or anchor in Page(target).anchors, link


@parametrize_pages
def test_source_files_exist(page):
    for span in page.code_spans:
        if "/" in span and " " not in span and span.endswith(".py"):
            assert any((directory / span).exists() for directory in (ROOT, ROOT / "semidet")), span


@parametrize_pages
def test_python_names_resolve_after_importing_semidet(page):
    for span in (span for span in page.code_spans if span.startswith("semidet.")):
        name = span.partition("(")[0]
        assert name.split(".")[1] in dir(semidet), span
        pkgutil.resolve_name(name)


@parametrize_pages
def test_inline_commands_use_existing_options_and_settings(page):
    for span in page.code_spans:
        if span.startswith(("python ", "pip ")):
            for argv in parse_commands(span):
                shell.run_command(argv)
        elif span.startswith("semidet "):
            _, command_name, *arguments = next(parse_commands(span))
            parameters = get_command(app).commands[command_name].params
            known_options = {"--help", *(option for parameter in parameters for option in parameter.opts)}
            assert {argument for argument in arguments if argument.startswith("--")} <= known_options, span
            setting_keys = {argument.partition("=")[0] for argument in arguments if "=" in argument}
            assert setting_keys <= set(TrainConfig.model_fields), span


def test_architecture_tables_name_identifiers_of_the_files_in_their_row():
    rows = re.findall(r"^\|.*\.py` \|$", Page(ROOT / "docs/architecture.md").text, re.MULTILINE)
    assert rows
    for row in rows:
        spans = CODE_SPAN.findall(row)
        paths = [span for span in spans if span.endswith(".py")]
        source = "".join((ROOT / "semidet" / path).read_text("utf-8") for path in paths)
        identifiers = {name for span in spans if span not in paths for name in span.split(".")}
        assert identifiers - set(re.findall(r"\w+", source)) == set(), row


def test_pages_named_in_source_files_exist():
    for pattern in ("semidet/**/*.py", "tools/**/*.py", "examples/*.py", "configs/*.yaml"):
        for path in ROOT.glob(pattern):
            for page_path in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8")):
                assert (ROOT / page_path).exists(), path


def test_readme_links_to_every_page():
    linked_paths = {ROOT / link for link in Page(ROOT / "README.md").links}
    assert {page.path for page in MANUAL_PAGES} - linked_paths == {ROOT / "README.md"}


def test_every_loss_is_documented():
    text = Page(ROOT / "docs/python-api.md").text
    result_types = {"MixedBatch", "PrecisionCoverage"}
    assert [name for name in semidet.losses.__all__ if name not in result_types and name not in text] == []
