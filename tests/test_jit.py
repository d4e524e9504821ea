from monteq.jit import compute_source_checksum


def test_checksum_covers_exactly_the_transitive_imports(tmp_path):
    def compute_checksum(name, **edits):
        sources = {
            "kernel": "from package import helper",
            "helper": "import os\nfrom package.constants import SIZE",
            "constants": "SIZE = 1",
            "unrelated": "",
        }
        (package := tmp_path / name / "package").mkdir(parents=True)
        for module, text in (sources | edits).items():
            (package / f"{module}.py").write_text(text)
        return compute_source_checksum(package / "kernel.py", package.parent)

    assert compute_checksum("first") == compute_checksum("second", unrelated="SIZE = 2")
    assert compute_checksum("third") != compute_checksum("fourth", constants="SIZE = 2")
