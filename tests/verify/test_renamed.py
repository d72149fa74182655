"""A loss copied under other names, letters and words gets the same vectors, verdicts and causes."""

import inspect
import re
from dataclasses import replace
from typing import Annotated

import numpy as np
import pytest
from pydantic.fields import FieldInfo
from torch import Tensor

import lossd
from lossd.engine.catalogue import find, losses
from lossd.spec.declaration import LOSSES
from lossd.verify.vectors.requests import samples
from tests.verify.helpers import slugs, verify

LETTERS = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "NOPQRSTUVWXYZABCDEFGHIJKLM")
PLAIN = [name for name, loss in losses().items() if loss.plain]


class Copy:
    """Every argument, axis and description is renamed. What the author wrote as code is handed the old names."""

    def __init__(self, loss):
        self.loss = loss
        self.new = {name: f"arg{index}" for index, name in enumerate([*loss.inputs, *loss.params])}
        self.old = {new: old for old, new in self.new.items()}

    def renamed(self, named):
        return {self.new[name]: value for name, value in named.items()}

    def restored(self, named):
        return {self.old[name]: value for name, value in named.items()}

    def request(self, request):
        names = {field: self.renamed(request[field]) for field in ("inputs", "params")}
        return request | names | {"grad": [self.new[name] for name in request["grad"]]}

    def signatures(self, text):
        if not isinstance(text, str):
            return [self.signatures(each) for each in text]
        return re.sub(r"(\w+):([^,]*)", lambda part: f"{self.new[part[1]]}:{part[2].translate(LETTERS)}", text)

    def role(self, role):
        when = tuple(case._replace(option=self.new.get(case.option), role=self.role(case.role)) for case in role.when)
        return replace(role, description="Some numbers.", when=when, dense=role.dense and self.role(role.dense))

    def parameter(self, parameter):
        name, annotation = parameter.name, parameter.annotation
        if name in self.loss.inputs:
            annotation = Annotated[Tensor, self.role(self.loss.inputs[name].role)]
        else:
            marks = [option for option, marked in self.loss.option_names.items() if marked == name]
            annotation = Annotated[annotation, *marks, FieldInfo(description="An option.")]
        return parameter.replace(name=self.new[name], annotation=annotation)

    def declaration(self):
        loss = self.loss

        def function(**arguments):
            """Something else."""
            return loss.function(**self.restored(arguments))

        parameters = inspect.signature(loss.function, eval_str=True).parameters.values()
        function.__signature__ = inspect.Signature([self.parameter(each) for each in parameters])
        traits = {
            "shapes": self.signatures(loss.shapes),
            "example": self.renamed(loss.example),
            "rows": loss.rows and loss.rows.translate(LETTERS),
            "classes": loss.classes and loss.classes.translate(LETTERS),
            "axis": loss.axis and self.new[loss.axis],
        }
        if loss.check:
            traits["check"] = lambda inputs, params: loss.check(self.restored(inputs), self.restored(params))
        if loss.ignores:
            traits["ignores"] = lambda *given: [self.new.get(name) for name in loss.ignores(*map(self.restored, given))]
        if loss.cost:
            traits["cost"] = lambda layout: loss.cost(self.layout(layout))
        if callable(loss.coupled):
            traits["coupled"] = lambda params: loss.coupled(self.restored(params))
        return replace(
            loss, name="acme.copy", function=function, formula="x", aliases=(), symbols={}, source=None, **traits
        )

    def layout(self, layout):
        by_input = {field: self.restored(getattr(layout, field)) for field in ("axes", "row_axes", "class_axes")}
        return replace(layout, sizes={key.translate(LETTERS): size for key, size in layout.sizes.items()}, **by_input)


@pytest.fixture
def copy(request, monkeypatch):
    made = Copy(find(request.param))
    monkeypatch.setitem(LOSSES, "acme.copy", made.declaration())
    return made


def each_plain_loss(*quick):
    marked = [pytest.param(name, marks=() if name in quick else pytest.mark.extended) for name in PLAIN]
    return pytest.mark.parametrize("copy", marked, indirect=True)


def requests_of(name):
    return list(samples(find(name), np.dtype("float32"), 0, strict=True, grad=None))


@each_plain_loss("cross_entropy", "huber_loss")
def test_the_vectors_are_the_same_and_cross_real_sizes(copy):
    ours, theirs = requests_of(copy.loss.name), requests_of("acme.copy")
    assert [each.group for each in ours] == [each.group for each in theirs]
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_equal(copy.request(one.request), other.request, one.name)
    assert {"large", "extreme"} <= {each.group for each in ours}


@each_plain_loss("huber_loss")
def test_the_verdicts_and_causes_are_the_same(copy):
    name, prediction = copy.loss.name, copy.loss.prediction
    request = next(each.request for each in samples(copy.loss, np.dtype("float32"), 0, strict=False, grad=[prediction]))
    right = lossd.compute(name, **request)
    outputs = {key: 2 * value for key, value in right.outputs.items()}
    ours = verify(name, request, {"outputs": outputs, "grads": right.grads})
    theirs = verify("acme.copy", copy.request(request), {"outputs": outputs, "grads": copy.renamed(right.grads)})
    assert ours["verdict"] == theirs["verdict"] == "fail"
    assert [*ours["checks"].values()] == [*theirs["checks"].values()]
    assert slugs(ours) == slugs(theirs)
