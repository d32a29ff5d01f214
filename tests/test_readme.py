from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_figures_are_those_of_the_result_files(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import results

    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert "| Measure |" in readme
    assert results.with_current_figures(readme) == readme, "run `python -m benchmarks.results`"
