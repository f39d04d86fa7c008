"""Every fenced sample in the documentation runs, in the order of its page."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from semidet.config.train_config import load_config
from semidet.modeling import weights
from tests.docs import sample_context, shell
from tests.docs.pages import PAGES, Page, parse_commands
from tests.tools.fakes import write_protocols

COMMAND = re.compile(r"^\s*(\$ |semidet |python |pip |import |from \S+ import )", re.MULTILINE)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("samples")
    with pytest.MonkeyPatch.context() as patch:
        sample_context.patch_training(patch)
        patch.setattr(
            weights, "download_weights", lambda name, *_: pytest.fail(f"A sample would download {name}.")
        )
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        sample_context.write_files(root)
        yield root


@pytest.fixture
def working_directory(template_directory, tmp_path, monkeypatch):
    directory = shutil.copytree(template_directory, tmp_path / "samples")
    monkeypatch.chdir(directory)
    monkeypatch.syspath_prepend(directory)
    yield directory
    for name in [name for name in sys.modules if (directory / name.partition(".")[0]).exists()]:
        del sys.modules[name]


def run_samples(page):
    variables = sample_context.build_variables()
    assert not re.search(r"```|~~~|<pre|\n\n(    |\t)", page.prose), "Put a sample between plain ``` fences."
    for language, code, line_number in page.samples:
        print(f"{page.path.name}, line {line_number}")  # pytest shows this on failure.
        _clear_outputs(code)
        match language:
            case "python":
                exec(compile("\n" * (line_number - 1) + code, page.path, "exec"), variables)
                if loss := variables.pop("loss", None):
                    assert loss.total.isfinite() and loss.total.requires_grad
            case "sh":
                for argv in parse_commands(code):
                    shell.run_command(argv)
            case "yaml":
                Path("sample.yaml").write_text(code, "utf-8")
                load_config(Path("sample.yaml"), {"labeled": "labels.json"})
            case "text":
                assert not COMMAND.search(code), "Mark a sample as sh or python, and not as text."
            case _:
                pytest.fail(f"Mark a sample as sh, python, yaml or text, and not as {language!r}.")


def _clear_outputs(code):
    """Delete the output paths of `code`, which an earlier sample may have used, unless it only resumes."""
    for line in code.splitlines():
        if "--resume" not in line or re.search("--labeled|--config", line):
            for name in re.findall(r'(?:--out |--draw |out=")(\w[\w/-]*)', line):
                shutil.rmtree(name, ignore_errors=True)


@pytest.mark.parametrize("page", [page for page in PAGES if page.samples], ids=lambda page: page.path.stem)
def test_every_sample_runs(page, working_directory):
    if "runs/data/" in page.text:
        write_protocols(working_directory / "runs/data")
    run_samples(page)


@pytest.mark.parametrize(
    "text",
    [
        "```\nsemidet demo\n```",
        "```bash\nsemidet demo\n```",
        "```text\nsemidet demo\n```",
        "~~~sh\nsemidet demo\n~~~",
        "Run:\n\n    semidet demo",
        "- Run:\n  ```python\n  semidet.trian\n  ```",
        "```sh\nmake demo\n```",
        "```sh\nsemidet eval --data val.json --modle runs/a\n```",
        "```sh\nsemidet train --labeled labels.json --out runs/b backbone=resnet18.nosuch\n```",
        "```sh\npython -m tools.interval_coverage --trails 3\n```",
        "```sh\npip install '.[tset]'\n```",
        "```yaml\nflpi: false\n```",
    ],
)
def test_invalid_or_unmarked_sample_fails(text, working_directory):
    (working_directory / "page.md").write_text(text + "\n")
    with pytest.raises((AssertionError, AttributeError, SystemExit, ValueError, pytest.fail.Exception)):
        run_samples(Page(working_directory / "page.md"))
