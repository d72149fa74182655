"""The console examples of the manual's page give what it shows."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "scoring.md").read_text()


@pytest.mark.parametrize(("command", "shown"), re.findall(r"```console\n\$ lossd (.*)\n([^`]*)```", PAGE))
def test_an_example(cli, save, command, shown):
    random = np.random.RandomState(0)  # its stream is the same in every release of numpy
    label, price = random.randint(0, 3, 3000), random.normal(300, 60, 3000).round()
    logits = random.normal(size=(3, 3000)) + 4 * np.eye(3)[label].T
    save("pets.csv", animal=np.array(["cat", "dog", "bird"])[label], **{f"logit_{n}": x for n, x in enumerate(logits)})
    region, (old, errors) = random.choice(["north", "south"], 3000), random.normal(0, [[10], [3]], (2, 3000))
    save(
        "prices.csv",
        price=price,
        old=price + old,
        new=price + old * np.where(region == "north", 0.7, 1) + errors,
        region=region,
    )
    Path("sales.csv").write_text("Pred,price\n1,2\n,3\n")
    ran = cli(*shlex.split(command))
    assert ran.out + ran.err == shown
