import re

from support.docs import ROOT


def test_every_test_that_the_page_names_exists():
    named = re.findall(r"`([\w/]+\.py)(?:::(\w+))?`", (ROOT / "docs/reliability.md").read_text())
    assert len(named) > 17
    assert [one for one in named if f"def {one[1]}" not in (ROOT / "tests" / one[0]).read_text()] == []
