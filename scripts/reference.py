"""Write docs/losses/ from the declarations: `python -m scripts.reference`."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

import lossd
from lossd.engine.catalogue import describe, listing, losses
from lossd.spec.declaration import Loss

FOLDER = Path(__file__).parents[1] / "docs/losses"
GENERATED = "<!-- Written by `python -m scripts.reference` from the declarations. Edit those, not this page. -->"

INTRODUCTION = f"""\
# Losses

{GENERATED}

A **plain name** gives the mathematically right value and gradient ([accuracy](../accuracy.md)). A **prefixed name**
gives what that framework gives, quirks included ([conventions](../conventions.md)). `lossd losses NAME` and
`GET /v1/losses/NAME` show the same entries. Post an example to `/v1/losses/NAME`; its result is shown to four digits.

| In a shape | Meaning |
|---|---|
| `N`, `C`, any other letter | One axis, of one size throughout the call. `N` is the rows and `C` the classes. |
| `*S` | Any number of axes. In `*A C *B` the axis parameter places `C`. |
| `()` | A single number. |
| `~` | Broadcasts to the shape that follows. |
| `&` | Broadcasts with the other inputs so marked. |

Formulas give the loss of one element or row. A plain `mean` over nothing is NaN, with a zero gradient and a warning.
"""
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def pages() -> dict[Path, str]:
    """One for the plain losses, and one for each framework."""
    frameworks = groupby(listing()["losses"], lambda heading: heading["framework"])
    names = {framework: [heading["name"] for heading in headings] for framework, headings in frameworks}
    written = {}
    for framework, own in names.items():
        others = ", ".join(f"[{each or 'plain names'}]({file_of(each)})" for each in names if each != framework)
        head = INTRODUCTION.rstrip() if framework is None else f"# {framework}\n\n{GENERATED}"
        blocks = [
            head,
            f"Other pages: {others}.",
            links(own),
            *(block for name in own for block in entry(losses()[name])),
        ]
        written[FOLDER / file_of(framework)] = "\n\n".join(blocks) + "\n"
    return written


def file_of(framework: str | None) -> str:
    return f"{framework or 'README'}.md"


def entry(loss: Loss) -> Iterator[str]:
    described = describe(loss)
    yield f"## {loss.name}"
    yield described["description"]
    yield f"```math\n{loss.formula}\n```"
    if symbols := described["symbols"]:
        yield "; ".join(f"$`{symbol}`$: {meaning}" for symbol, meaning in symbols.items()) + "."
    inputs = [[f"`{name}`", input_kind(it), it["description"]] for name, it in described["inputs"].items()]
    params = [[f"`{name}`", param_kind(it), it.get("description", "")] for name, it in described["params"].items()]
    yield table(["Argument", "Takes", "Meaning"], inputs + params)
    if described["shapes"]:
        yield "Shapes: " + " or ".join(f"`{with_scalars(shapes)}`" for shapes in described["shapes"]) + "."
    if loss.quirks:
        yield "\n".join(f"- {quirk}" for quirk in loss.quirks)
    notes = [f"Arguments of {loss.source}."] if loss.source else []
    if isinstance(loss.coupled, str):
        notes.append(f"No totals: {loss.coupled}.")
    if related := described["related"] if loss.plain else [loss.like] if loss.like else []:
        notes.append(f"See also {links(related)}.")
    yield " ".join(notes)
    request = {key: value for key, value in described["example"].items() if value}
    result = lossd.compute(loss.name, **request, dtype="float64", device="cpu")
    yield f"```json\n{json.dumps(request)}\n```"
    yield "gives " + " and ".join(f"`{name}` = `{rounded(output)}`" for name, output in result.outputs.items()) + "."


def input_kind(declared: dict[str, Any]) -> str:
    notes = [declared["domain"], declared["differentiable"] and "differentiable"]
    return ", ".join(["tensor" if declared["required"] else "optional tensor", *filter(None, notes)])


def param_kind(schema: dict[str, Any]) -> str:
    return f"{values_of(schema)}; " + (
        f"default `{json.dumps(schema['default'])}`" if "default" in schema else "required"
    )


def values_of(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(values_of, schema["anyOf"]))
    if options := schema.get("enum", [schema["const"]] if "const" in schema else []):
        return ", ".join(f"`{option}`" for option in options)
    if schema["type"] == "array":
        return f"list of {values_of(schema['items'])}s" if "items" in schema else "list"
    bounds = ", ".join(f"{sign} {schema[key]:g}" for key, sign in BOUNDS.items() if key in schema)
    return f"{schema['type']} {bounds}".strip()


def with_scalars(signature: str) -> str:
    return ", ".join(
        f"{part.strip()} ()" if part.strip().endswith(":") else part.strip() for part in signature.split(",")
    )


def rounded(array: Any) -> str:
    return json.dumps(np.vectorize(lambda number: float(f"{number:.4g}") + 0.0)(array).tolist())


def links(names: list[str]) -> str:
    return ", ".join(f"[{name}]({file_of(losses()[name].framework)}#{name.lower().replace('.', '')})" for name in names)


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
