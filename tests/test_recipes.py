"""Each recipe in the docs prints what the docs say."""

import re
from pathlib import Path

import pytest

RECIPES = re.findall(
    r"^## (.*?)\n.*?```python\n(.*?)```\s+```text\n(.*?)```",
    (Path(__file__).parents[1] / "docs/recipes.md").read_text(encoding="utf-8"),
    flags=re.DOTALL | re.MULTILINE,
)


@pytest.mark.parametrize("number", range(4))
def test_a_recipe_prints_what_it_says(number, capsys):
    title, code, output = RECIPES[number]
    exec(compile(code, title, "exec"), {})
    assert capsys.readouterr().out == output
