import pytest

from tests.contract.test_pages import test_the_examples_print_what_the_page_says as run_the_examples
from tests.programs import program


@pytest.mark.extended
@pytest.mark.parametrize(("page", "needs"), [("api", ["curl"]), ("open-inference", ["curl"])])
def test_the_calls_in_the_manual_work(page, needs, server, tmp_path, monkeypatch, capfd):
    for name in needs:
        program(name)
    run_the_examples(f"docs/{page}.md", server, tmp_path, monkeypatch, capfd)
