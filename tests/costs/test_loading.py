"""Loading files and modules of cost functions."""

import sys

import pytest

from trainer_plugins.costs import custom_metrics, load_cost_modules


def source(metric):
    return f"from trainer_plugins.costs import register_cost\nregister_cost('aten.mm', {metric!r})(print)\n"


def test_a_file_from_a_windows_editor_loads(tmp_path):
    path = tmp_path / "my costs.py"
    path.write_bytes(source("joules").replace("\n", "\r\n").encode("utf-8-sig"))
    load_cost_modules([str(path)])
    assert custom_metrics() == ["joules"]


def test_a_file_runs_once_per_content(tmp_path, capsys):
    path = tmp_path / "costs.py"
    for word in ("one", "one", "two"):
        path.write_text(f"print({word!r})")
        load_cost_modules([path])
    assert capsys.readouterr().out.split() == ["one", "two"]


def test_a_dotted_name_is_imported(tmp_path, monkeypatch):
    (tmp_path / "importable_costs.py").write_text(source("joules"))
    monkeypatch.syspath_prepend(tmp_path)
    load_cost_modules(["importable_costs"])
    del sys.modules["importable_costs"]
    assert custom_metrics() == ["joules"]


def test_a_dotted_name_is_found_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "nearby").mkdir()
    (tmp_path / "nearby" / "costs.py").write_text(source("joules"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    load_cost_modules(["nearby.costs"])
    assert custom_metrics() == ["joules"]


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("def broken(:", "SyntaxError"),
        ("raise OSError('a\\nb')", "OSError: a b"),
        ("raise SystemExit(3)", "SystemExit"),
    ],
)
def test_a_broken_file_gives_one_line_and_registers_nothing(tmp_path, ending, cause):
    path = tmp_path / "costs.py"
    path.write_text(source("joules") + ending)
    with pytest.raises(ValueError, match=rf"\ACould not load the costs in .*costs\.py: {cause}.*\Z"):
        load_cost_modules([str(path)])
    assert custom_metrics() == []


@pytest.mark.parametrize(("name", "cause"), [("no_such.py", "No such file"), ("no_such.costs", "No module named")])
def test_a_missing_module_is_named(name, cause):
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        load_cost_modules([name])
