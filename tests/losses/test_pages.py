"""The generated pages are current."""

import pytest

from scripts import accuracy, reference


def test_the_reference_is_current():
    current = {path: path.read_text(encoding="utf-8") for path in reference.FOLDER.iterdir()} == reference.pages()
    assert current, "run python -m scripts.reference"


def test_the_accuracy_page_is_current():
    written = accuracy.PAGE.read_text(encoding="utf-8")
    if accuracy.TORCH not in written:
        pytest.skip("the page shows another version of torch")
    assert written == accuracy.page(), "run python -m scripts.accuracy"
