import pytest

from tests.support.doc_runner import DocRunner, extract_code_blocks


def extract_expected_outputs(page):
    return [code for language, code in extract_code_blocks(page) if language == "text"]


def test_deciding_page_prints_documented_comparison_and_policy(tmp_path, sqlite_server):
    with DocRunner(tmp_path, sqlite_server.url) as runner:
        output = runner.run_page("docs/deciding.md")
    _, table, policy = extract_expected_outputs("docs/deciding.md")
    assert table in output and policy in output, output
    assert "vouchers is worse than best" in output


@pytest.mark.parametrize("page", ["docs/evaluation.md", "docs/methods.md"])
def test_page_prints_documented_output(tmp_path, sqlite_server, page):
    with DocRunner(tmp_path, sqlite_server.url) as runner:
        assert runner.run_page(page) == "".join(extract_expected_outputs(page))
