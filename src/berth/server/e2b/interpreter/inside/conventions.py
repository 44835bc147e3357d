"""Run once in a Python kernel, so that it shows what E2B's would: a chart's data, saved images and whole lists."""

import contextlib
import importlib.util
import json
import sys
from typing import Any

from IPython import get_ipython
from IPython.core.formatters import BaseFormatter
from IPython.display import display


class Charts(BaseFormatter):
    format_type = "e2b/chart"

    def __call__(self, value: object) -> object:
        figures = sys.modules.get("matplotlib.figure")
        if figures and isinstance(value, figures.Figure):
            with contextlib.suppress(Exception):  # The package is missing, or cannot read this chart.
                from e2b_charts import chart_figure_to_dict  # type: ignore[import-untyped]

                return json.loads(json.dumps(chart_figure_to_dict(value), default=plain)) or None
        return None


def plain(value: Any) -> object:
    return value.isoformat() if hasattr(value, "isoformat") else value.tolist()


def show_when_saved(images: Any) -> None:
    save = images.Image.save

    def save_and_show(image: object, fp: object, *others: object, **options: object) -> None:
        save(image, fp, *others, **options)
        if isinstance(fp, str):
            with contextlib.suppress(Exception):
                display(image)

    images.Image.save = save_and_show
    images.Image.show = lambda image, title=None: display(image)


class OnImportingImages:
    def find_spec(self, name: str, *_: object, **__: object) -> Any:
        if name != "PIL.Image":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec:
            load = spec.loader.exec_module

            def load_and_patch(module: object) -> None:
                load(module)
                show_when_saved(module)

            spec.loader.exec_module = load_and_patch
        return spec


shell: Any = get_ipython()
formats = shell.display_formatter
formats.formatters[Charts.format_type] = Charts(parent=formats)
formats.formatters["text/plain"].max_seq_length = 0
if "PIL.Image" in sys.modules:
    show_when_saved(sys.modules["PIL.Image"])
else:
    sys.meta_path.insert(0, OnImportingImages())
