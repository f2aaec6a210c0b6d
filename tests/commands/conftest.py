import pytest

from hilbert_head import cli


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail, and returns its one-line message."""

    def run(*args):
        capsys.readouterr()
        assert cli.main([str(arg) for arg in args]) == 1
        errors = capsys.readouterr().err
        assert "Traceback" not in errors
        message = errors.splitlines()[-1]
        assert message.startswith("hilbert-head: ")
        return message

    return run
