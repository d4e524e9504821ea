import json

import pytest

from monteq.cli import main


@pytest.fixture
def run_cli(sqlite_server, monkeypatch, capsys):
    """Run a command. Return its JSON output, or its stderr if `exit_code` is nonzero."""

    def run(*arguments, exit_code=0):
        command = ["monteq", *map(str, arguments), "--json", "--url", sqlite_server.url]
        monkeypatch.setattr("sys.argv", command)
        with pytest.raises(SystemExit) as exit_info:
            main()
        output, errors = capsys.readouterr()
        assert exit_info.value.code == exit_code, errors
        return errors if exit_code else json.loads(output)

    return run


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="log.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write
