import pytest

from tests.teachers.offline.fakes import write_records


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    """32 labeled scenes."""
    return write_records(tmp_path_factory.mktemp("offline") / "labeled", 32)
