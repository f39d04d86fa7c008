"""An invalid command line or an operating system error ends in one message and exit status 2."""

import errno
import resource
from contextlib import contextmanager

import pytest

import semidet
from semidet.cli import app
from tests.api.trained_model import trained
from tests.support import TINY

COMMANDS = {info.name or info.callback.__name__: info.callback for info in app.registered_commands}
SETTINGS = " ".join(f"{key}={value}" for key, value in TINY.items())


@pytest.fixture
def get_error_line(command, scenes, tmp_path, monkeypatch):
    """Run a failing command and return its last line. L, F and RUN stand for labels, images and a model."""
    monkeypatch.chdir(tmp_path)
    paths = {"L": scenes["val"], "F": scenes["unlabeled"], "RUN": trained(scenes).path}
    model = (paths["RUN"] / "model.safetensors").read_bytes()
    (tmp_path / "cut.safetensors").write_bytes(model[:-9])
    (tmp_path / "checkpoint.pt").symlink_to(paths["RUN"] / "checkpoint.pt")

    def run(line):
        status, stdout, message = command(*(paths.get(word, word) for word in line.split()))
        assert (status, stdout, f"\n{message}".count("\nError: ")) == (2, "", 1)
        assert "Usage" not in message
        return message.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train --val L --val=F --out o", "--val is given 2 times, and takes one value. To use"),
        ("eval --data L --model RUN --model RUN", "--model is given 2 times"),
        ("train --labelled L --out o", "The nearest is --labeled."),
        ("train --labeled L --out o --batch-size 4", "batch_size=VALUE"),
        ("predict --model RUN F --out o video_fps=3", "Use --video-fps."),
        ("check --labeled L flip=false", "This command takes only class_map"),
        ("train --labeled ~no-such-user/a --out o", "does not exist"),
        ("crossval --config ~no-such-user/a --out o", "can't be read"),
        ("export --model ~no-such-user/a --format torchvision --out o", "There is no model"),
        ("train --labeled L --out cut.safetensors", "is a file"),
        ("train --labeled L --start-from cut.safetensors --out o", "Copy it again"),
        ("predict --model checkpoint.pt F --out o", "Name a run directory"),
        # These come before the data is read.
        ("train --labeled absent --out o weights=absent.pth", "absent.pth is not a file"),
        ("crossval --labeled absent --out o second_opinion=absent.pth", "absent.pth is not a file"),
        ("train --labeled absent --out o --devices 9999", "is too many"),
    ],
)
def test_invalid_arguments_are_reported_with_a_remedy(get_error_line, tmp_path, line, expected):
    assert expected in get_error_line(line)
    assert not (tmp_path / "o").exists()


@contextmanager
def limit_file_size(size):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize(
    "line",
    [
        "demo",
        f"train --labeled L --steps 1 {SETTINGS}",
        f"crossval --labeled L --unlabeled F --folds 2 --steps 1 {SETTINGS}",
        "predict --model RUN F",
        "suggest --model RUN F --count 2",
        "export --model RUN --format torchvision",
    ],
    ids=lambda line: line.split()[0],
)
def test_full_disk_is_reported(get_error_line, line, tmp_path, monkeypatch):
    monkeypatch.setenv("SEMIDET_CACHE", str(tmp_path / "cache"))
    with limit_file_size(500):
        message = get_error_line(f"{line} --out o")
    assert "File too large" in message
    assert "Free disk space" in message


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.EROFS, "Read-only file system", "o"), "o: Read-only file system. Change its"),
        (MemoryError(), "Out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "Out of memory"),
    ],
)
def test_system_errors_are_reported_with_a_remedy(get_error_line, monkeypatch, error, expected):
    def fail(*_):
        raise error

    monkeypatch.setattr("semidet.deploy.model_file.build_detector", fail)
    assert expected in get_error_line("predict --model RUN F --out o")


def test_internal_error_keeps_its_traceback(get_error_line, monkeypatch):
    monkeypatch.setattr("semidet.api.export.stage_output", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        get_error_line("export --model RUN --format torchvision --out o")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_on_one_line(command, name):
    example = "Example:" + COMMANDS[name].__doc__.partition("Example:")[2].rstrip()
    assert example.startswith(f"Example: semidet {name} ")
    assert example in command(name, "-h")[1]


def test_version_is_printed(command):
    assert command("--version")[:2] == (0, f"semidet {semidet.__version__}\n")
