import re
import shlex
from pathlib import Path

import pytest

from mil_lightning import Results
from mil_lightning.experiment import load_experiments
from tests.helpers import command, experiment_file

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LINES = [
    re.findall(r"(?:^|`)lightning (?:run|check|prepare) ([a-z][^`#\n]*)", page.read_text(), re.M) for page in PAGES
]


@pytest.mark.parametrize("line", sorted({line.strip() for lines in LINES for line in lines}))
def test_documented_commands_parse(line, monkeypatch):
    monkeypatch.chdir(ROOT)
    words = shlex.split(line)
    flags = next((index for index, word in enumerate(words) if word.startswith("--")), len(words))
    assert len(load_experiments(words[:flags], {}, words[flags:])) >= flags


def test_the_documented_method_runs(painted, tmp_path):
    page = (ROOT / "docs" / "adding-a-method.md").read_text()
    for language, name in (("python", "top_k.py"), ("yaml", "top_k.yaml")):
        (tmp_path / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.S)[1])
    done = command("run", experiment_file(tmp_path, painted), "--config", "top_k.yaml", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "TopK (k 4)" in Results(tmp_path / "run").report.read_text()
