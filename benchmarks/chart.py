"""Draw the figures that `benchmarks.serving --peers --save` wrote.

python -m benchmarks.chart figures.json docs/images/performance.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

_PANELS = {
    "W1 req/s": "W1: small JSON\nrequests a second; more is better",
    "W2": "W2: 256x1000 JSON, gradient\nmilliseconds; less is better",
    "W3": "W3: 65 MB binary\nmilliseconds",
    "W4": "W4: 65 MB, gradient, Python client\nmilliseconds",
}


def main(source: str, picture: str) -> None:
    results = json.loads(Path(source).read_text())
    figure = Figure((10, 5.4), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(2, 2).flat, _PANELS.items(), strict=True):
        figures = {name: value for name, value in results[column].items() if name != "bare ASGI"}
        names = sorted(figures, key=figures.__getitem__, reverse=not column.endswith("req/s"))
        colours = [{"lossd": "#1f6feb", "raw TCP": "#d8dee4"}.get(name, "#8c959f") for name in names]
        axes.bar_label(axes.barh(names, [figures[name] for name in names], color=colours), fmt="{:,.0f}", padding=3)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
