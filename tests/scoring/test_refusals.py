import json
from pathlib import Path

import numpy as np
import pytest

PETS = "cross_entropy d.npz input=logits target=label"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("npair_loss d.npz anchor=logits positive=logits labels=label", "has no totals by row: "),
        ("softmax d.npz input=logits", "it is not a loss"),
        ("cross_entrpy d.npz", "did you mean cross_entropy"),
        ("d.npz input=logits", "name a loss first"),
        ("cross_entropy input=logits target=label", "no file to take the column logits from"),
        ("cross_entropy d.npz input=logits targt=label", "did you mean target"),
        ("cross_entropy d.npz input=logits target=lable", "d.npz has no column lable; did you mean label"),
        ("cross_entropy gone-*.npz", "there is no file gone-*.npz"),
        ("cross_entropy d.npz input=logits target=short.npy", "short.npy ends after 3 rows, but d.npz has more"),
        ("cross_entropy d.npz input=logits target=animal --classes cat,dog,fish", "'bird' is not one of the classes"),
        ("cross_entropy d.npz input=logits target=animal --classes ant,cat,dog,bird", "names 4 classes, but the"),
        ("cross_entropy d.npz input=logits target=animal --classes cat,cat,dog", "a different name for each"),
        ("mse_loss input=[1] target=[2]", "use `lossd compute`"),
        (f"{PETS} ./d.npz", "given twice"),
        (f"{PETS} -p label_smoothing=2", "label_smoothing"),
        (f"{PETS} --version 2", "--version has no effect without --network"),
        (f"{PETS} --against-version 2", "no effect without --against-network"),
        (f"{PETS} --output y", "no effect without --network"),
        (f"{PETS} --store elsewhere", "no effect without --network"),
        (f"{PETS} --force", "no effect"),
        (f"{PETS} --classes-last", "no effect, as a row of input has no other axis"),
        ("distillation_loss d.npz student_logits=logits teacher_logits=logits --classes-last", "last already"),
        ("mse_loss d.npz input=logits target=logits --classes-last", "has no class axis"),
        (f"{PETS} -p reduction=none", "no effect on a score"),
        (f"{PETS} --join label", "--join matches the rows of several files"),
        (f"{PETS} --by label --by label", "a column twice"),
        (f"{PETS} --by=", "--by is empty"),
        (f"{PETS} weight=", "names no column"),
        (f"{PETS} --fail-above nan", "needs a number"),
        (f"{PETS} --against inptu=logits", "did you mean input"),
        (f"{PETS} --against weight=[1,2,3]", "needs the same weights"),
        (f"{PETS} --weight logits", "one number for each row"),
        (f"{PETS} --out rows.xlsx", "must end in one of .csv"),
        (f"{PETS} --report d.npz", "already an input"),
        (f"{PETS} --out no/such/rows.csv", "a folder that exists"),
        (f"{PETS} --device cuda:99", "not on this machine"),
    ],
)
def test_a_mistake_is_named(refusal, save, pets, words, complaint):
    save("d.npz", **pets)
    np.save("short.npy", [0, 1, 2])
    assert complaint in refusal(words)


def test_a_label_out_of_range_names_its_place(refusal, save, pets):
    pets["label"][150], pets["logits"][3] = 7, np.nan
    save("d.npz", **pets)
    complaint = refusal(f"{PETS} --batch-size 16 --skip-bad")
    assert "d.npz, row 151, column label: target is 7, but input has 3 classes" in complaint


def test_rows_are_never_taken_for_classes(refusal, save):
    """With as many rows as classes, these would fit one batch and give a wrong number."""
    save("d.npz", logits=np.eye(3), label=[0, 1, 2], w=[1.0, 2.0, 3.0], p=[0.2, 0.3, 0.5])
    assert "weight has shape" in refusal(f"{PETS} weight=w")
    assert "weight has shape" in refusal("mse_loss d.npz input=w target=w weight=[1,2,3]")
    assert "no leading row axis" in refusal("cross_entropy d.npz input=w target=p")


def test_no_rows(refusal, score):
    Path("none.csv").write_text("input,target\n")
    Path("bad.csv").write_text("input,target\nx,1\n")
    Path("one.csv").write_text("input,target\n3,1\n")
    assert "no rows to score in none.csv" in refusal("mse_loss none.csv")
    assert "all 1 are bad" in refusal("mse_loss bad.csv --skip-bad")
    result = score("mse_loss none.csv bad.csv one.csv --skip-bad --out rows.csv")
    assert (result["loss"], result["rows"], result["skipped"], result["interval"]) == (4, 1, 1, None)


@pytest.mark.parametrize("command", ["score", "compute"])
@pytest.mark.parametrize(
    ("first", "second", "complaint"),
    [
        ("p\n1\n\n3\n4\n", "y\n1\n2\n\n4\n", "row 2 is empty in a.csv but not in b.csv"),
        ("1\n2\n\n", "1\n\n3\n", "row 2 is empty in b.csv but not in a.csv"),
        ("\n2\n3\n", "y\r\n1\r\n\r\n3\r\n", "row 1 is empty in a.csv"),
        ("1,2\n,\n5,6\n7,8\n", "1,2\n3,4\n,\n7,8\n", "row 2 is empty in a.csv"),
        ("p\n1\n\n3\n", "Title\n\ny\n1\n\n3\n\n", None),
        ("p\n\n1\n\n3\n\n", "y\n1\n3\n", None),
        ("1\n3\n\n\n", "y\n1\n3\n\n", None),
    ],
)
def test_empty_rows_never_shift_one_file_against_another(cli, command, first, second, complaint):
    Path("a.csv").write_text(first)
    Path("b.csv").write_text(second)
    ran = cli(command, "mse_loss", "input=a.csv", "target=b.csv", "--json")
    if complaint:
        assert ran.status == 2 and complaint in ran.err
    else:
        assert json.loads(ran.out)["totals"] == {"sum": 0, "weight": 2}
