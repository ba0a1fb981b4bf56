"""The manual's commands, code and notebooks, run as written on tiny models."""

import csv
import json
import re
import shlex
import shutil

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.processes import ROOT
from vocab_ray.cli.main import run_cli
from vocab_ray.cli.parser import build_parser
from vocab_ray.summarization.task import load_task

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "jobs" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These start servers or many processes, and tests of their own run them.
ONLY_PARSED = ("serve", "sweep")


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def extract_commands(page):
    text = "".join(extract_code_blocks(page, "sh")).replace("\\\n", "").replace("HuggingFaceTB/SmolLM2-135M", "MODEL")
    return [shlex.split(line, comments=True) for line in re.findall(r"(?:^vocab-ray|-m vocab_ray) (.*)", text, re.M)]


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


@pytest.fixture(scope="module")
def docs_workspace(models, encoder, documents, pairs, tmp_path_factory):
    """A directory with everything that the pages name, and the run that later pages start from."""
    directory = tmp_path_factory.mktemp("docs")
    shutil.copytree(models["llama"], directory / "MODEL")
    judge_config = shutil.copytree(models["llama"], directory / "JUDGE") / "config.json"
    judge_config.write_text(json.dumps(json.loads(judge_config.read_text()) | {"max_position_embeddings": 2048}))
    shutil.copytree(encoder, directory / "ENCODER")
    (directory / "notes").mkdir()
    for number, text in enumerate(documents[:400]):
        (directory / "notes" / f"{number}.txt").write_text(text)
    write_csv(directory / "pairs.csv", ["source", "summary"], [(p["source"], p["summary"]) for p in pairs])
    write_csv(directory / "terms.csv", ["definition", "term"], [(p["source"], p["summary"]) for p in pairs])
    (directory / "recipe.yaml").write_text(extract_code_blocks("docs/recipes.md", "yaml")[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        commands = extract_commands("README.md")
        assert [command[0] for command in commands] == ["audit", "adapt", "compare", "serve", "publish"]
        assert all(build_parser().parse_args(command) for command in commands)
        assert [run_cli(command) in (0, 3) for command in commands[:2]] == [True, True]  # other pages run the rest
        yield directory


@pytest.mark.parametrize("page", ["commands", "summarization", "definitions", "recipes", "serving", "cluster"])
def test_a_pages_commands_work(docs_workspace, page):
    found = extract_commands(f"docs/{page}.md")
    assert found
    for command in found:
        build_parser().parse_args(command)
        if command[0] not in ONLY_PARSED and page != "cluster":
            assert run_cli(command) in (0, 3), command  # a tiny random model may fail its acceptance check


def test_the_python_examples_work_and_an_export_trains_further_with_peft(docs_workspace):
    names = {}
    for code in extract_code_blocks("docs/python.md", "python"):
        exec(code, names)
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in names["model"].parameters())


def test_the_example_task_loads(tmp_path):
    (tmp_path / "task.yaml").write_text(extract_code_blocks("docs/summarization.md", "yaml")[0])
    assert load_task(str(tmp_path / "task.yaml")).render_template({"source": "x"}) == "Findings:\nx\nImpression:"


@pytest.mark.parametrize("name", [path.name for path in sorted(ROOT.glob("notebooks/*.ipynb"))])
def test_a_notebook_runs_and_draws(docs_workspace, name, monkeypatch):
    for variable, value in {"MODEL": "MODEL", "CORPUS": "notes", "RUN": "runs/notes"}.items():
        monkeypatch.setenv(variable, str(docs_workspace / value))
    book = NotebookClient(nbformat.read(ROOT / "notebooks" / name, 4)).execute()
    assert any("image/png" in output.get("data", ()) for cell in book.cells for output in cell.get("outputs", ()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for file, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading


def test_readme_table_repeats_figures_from_the_measurements_page():
    table_rows = re.findall(r"^\|.*\d.*\|$", (ROOT / "README.md").read_text(), re.MULTILINE)
    figures = re.findall(r"[\d.]+(?:%| s\b)", "\n".join(table_rows))
    measurements = (ROOT / "docs" / "measurements.md").read_text()
    assert len(figures) == 6
    assert [figure for figure in figures if f" {figure}" not in measurements] == []
