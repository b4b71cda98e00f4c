"""One HTML page that needs no other file, no script and no network."""

import base64
import importlib.util
from collections.abc import Sequence
from typing import Any

import jinja2

from edgespec.bench import tables
from edgespec.bench.journal import Answers
from edgespec.bench.questions import Question

NO_PLOTS = "The report has no plots; run `pip install '.[bench]'`, and the same command again."

_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>edgespec bench</title>
<style>
  body { font: 15px/1.4 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
  table { border-collapse: collapse } img { max-width: 100% }
  th, td { padding: .2em .7em; text-align: right; border-bottom: 1px solid #ddd }
  th:first-child, td:first-child { text-align: left }
  pre { white-space: pre-wrap; background: #f5f5f5; padding: .6em }
</style>
<h1>edgespec bench</h1>
{% for line in description %}<p>{{ line }}</p>
{% endfor %}
{% for title, svg in plots.items() %}
<img alt="{{ title }}" src="data:image/svg+xml;base64,{{ svg }}">
{% else %}<p>{{ no_plots }}</p>
{% endfor %}
{% for task, rows in tasks.items() %}<h2>{{ task }}</h2>
<table>
<tr>{% for column in columns %}<th>{{ column }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table>
{% endfor %}
<h2>Answers</h2>
{% for question, turns in questions %}<details>
<summary>{{ question.question_id }} ({{ question.category }}):
{{ question.turns[0][:90] }}</summary>
{% for asked, answers in turns %}<pre>{{ asked }}</pre>
{% for text, names in answers.items() %}<p>{{ names | join(", ") }}:</p><pre>{{ text }}</pre>
{% endfor %}{% endfor %}</details>
{% endfor %}</html>
"""


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def html_page(summary: dict[str, Any], answered: Sequence[tuple[Question, Answers]]) -> str:
    plots = {}
    if can_plot():
        from edgespec.bench.plots import all_plots

        plots = {title: base64.b64encode(svg).decode() for title, svg in all_plots(summary).items()}

    def by_text(answers: Answers, turn: int) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in summary["methods"]:
            names.setdefault(answers[name][turn].text, []).append(name)
        return names

    return (
        jinja2.Environment(autoescape=True)
        .from_string(_TEMPLATE)
        .render(
            description=tables.describe(summary),
            plots=plots,
            no_plots=NO_PLOTS,
            columns=tables.COLUMNS,
            tasks={task: tables.rows(summary, task) for task in tables.tasks_of(summary)},
            questions=[
                (question, [(text, by_text(answers, i)) for i, text in enumerate(question.turns)])
                for question, answers in answered
            ],
        )
    )
