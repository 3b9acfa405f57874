import re

import pytest

from support.docs import PAGES, ROOT, python_of, run_python_of

QUICK = ["README.md", "docs/python.md", "docs/blocks.md"]
RUN_ELSEWHERE = ["docs/admin.md", "docs/transformers.md"]  # By test-deploy and test-engines.


@pytest.mark.parametrize("page", QUICK)
def test_the_examples_run(page, node):
    run_python_of(page, node)


def test_no_page_has_examples_that_nothing_runs():
    assert {str(page.relative_to(ROOT)) for page in PAGES if python_of(page)} == {*QUICK, *RUN_ELSEWHERE}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
                    page.name
                )
    assert all(f"(docs/{page.name})" in (ROOT / "README.md").read_text() for page in ROOT.glob("docs/*.md"))
