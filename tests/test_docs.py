"""Runs every code block of these documentation pages."""

import re

from tests.support.doc_runner import DocRunner, extract_code_blocks


def test_readme_runs(tmp_path):
    assert extract_code_blocks("README.md")
    with DocRunner(tmp_path) as runner:
        assert "Traceback" not in runner.run_page("README.md")


def test_quickstart_saves_and_queries_policy(tmp_path):
    with DocRunner(tmp_path) as runner:
        output = runner.run_page("docs/quickstart.md")
    assert re.search(r"exact value +0.95099\noptimal value +0.95099", output)
    assert "search recharge" in output
    assert '"actions":["search","recharge"]' in output


def test_python_client_page_runs(tmp_path, sqlite_server):
    with DocRunner(tmp_path, sqlite_server.url) as runner:
        assert "stick\n" in runner.run_page("docs/python-client.md")


def test_generated_python_client_posts_episodes_and_reads_policy(tmp_path, sqlite_server):
    with DocRunner(tmp_path, sqlite_server.url) as runner:
        output = runner.run_page("docs/generated-clients.md")
    assert "['left', 'right'] ['right', 'left']" in output


def test_simulators_page_runs(tmp_path, sqlite_server):
    with DocRunner(tmp_path, sqlite_server.url) as runner:
        output = runner.run_page("docs/simulators.md")
    assert "run swap\n" in output
    assert '"action":null,"probability":null,"trail":null' in output


def test_shipping_page_runs(tmp_path, sqlite_server):
    with DocRunner(tmp_path, sqlite_server.url) as runner:
        assert '"actions":[2,' in runner.run_page("docs/shipping.md")
    assert (tmp_path / "pond-1.json").exists()
