"""`tercet report`, and the report.html that each run ends with: one page with no script and no link to anything."""

import html
import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from tercet.config.errors import UsageError
from tercet.config.report import ReportConfig
from tercet.data.order import evenly_spaced
from tercet.runtime.dashboard import DASHBOARDS
from tercet.runtime.results import REPORT, TITLES, Record, Results, is_run, read_results
from tercet.runtime.text import dispensable, number, printable
from tercet.runtime.verdict import best_actor_lines, verdict_of
from tercet.tools import plots

COLOURS = ("#2563eb", "#d9480f", "#0b8a63", "#9333ea", "#b7860b", "#d6336c", "#0e7490", "#57606a")
SHOWN_ANSWERS, FOLDED_ANSWERS, SHOWN_CHARACTERS = 8, 42, 6000
PHASES = {
    "generate": "Generating answers",
    "old_logprob": "Old log-probs",
    "reference": "Reference",
    "reward": "Reward",
    "value": "Critic's values",
    "critic": "Training the critic",
    "actor": "Training the actor",
}
LEGEND = "pale: training; bold dots: held out"
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: #f4f6f8; margin: 0 }
main { max-width: 1120px; margin: auto; padding: 16px 20px 48px }
h1 { font-size: 26px; margin: 16px 0 } h2 { font-size: 20px; margin: 40px 0 4px }
h3 { font-size: 15px; margin: 22px 0 8px } p { margin: 2px 0 } small, th, .faint { color: #5b6773 }
.verdict { background: #fff; border-radius: 8px; border-left: 6px solid var(--mark); padding: 12px 18px; margin: 9px 0 }
.good { --mark: #1a7f4b } .unclear { --mark: #b7860b } .bad { --mark: #c92a2a }
.headline { font-size: 18px; font-weight: 600; color: var(--mark); margin-bottom: 6px }
.warning { background: #fff0f0; border-radius: 6px; padding: 6px 10px; margin-top: 8px }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 12px }
.charts svg { width: 100%; height: auto }
table { width: 100%; table-layout: fixed; border-collapse: collapse; background: #fff; border-radius: 8px }
th, td { padding: 7px 14px; text-align: left; vertical-align: top; font-size: 14px }
tr + tr { border-top: 1px solid #e6e9ed } td, .verdict { overflow-wrap: anywhere }
.text { white-space: pre-wrap; max-height: 18em; overflow-y: auto; unicode-bidi: plaintext }
.bar { height: 12px; margin-top: 5px; border-radius: 3px } .time td:first-child { width: 25% }
.time td:last-child { width: 18%; text-align: right } summary { cursor: pointer; margin: 12px 0 8px; color: #5b6773 }
"""


@dataclass(frozen=True)
class Shown:
    name: str
    results: Results
    colour: str


def run(config: ReportConfig) -> None:
    folders = [Path(path) for path in config.run_dir]
    runs = _open(folders)
    default = folders[0] / REPORT if len(folders) == 1 else Path(REPORT)
    files = {Path(config.output_path or default): _page(runs)}
    if config.plot_path:
        files[Path(config.plot_path)] = _plot(runs)
    for shown in runs:
        print(f"{printable(shown.name)}: {verdict_of(shown.results).headline}")
    for path, text in files.items():
        _write(path, text)


def write_report(folder: Path) -> None:
    """For a run that has just ended. It raises nothing."""
    with dispensable(REPORT):
        _write(folder / REPORT, _page(_open([folder])))


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another place for it.") from error
    print(f"{'report':<10}{printable(str(path))}", flush=True)


def _open(folders: list[Path]) -> list[Shown]:
    """In the order of the steps, and named by what tells their folders apart."""
    found: dict[Path, Results] = {}
    for folder in folders:
        inside = [folder] if is_run(folder) else sorted(filter(is_run, folder.glob("[!.]*")))
        if not inside:
            raise UsageError(f"{folder} holds no run. Give a run's --output_dir, or the folder above it.")
        found |= {path.resolve(): read_results(path) for path in inside}
    above = os.path.commonpath([path.parent for path in found])
    runs = []
    for kind in TITLES:
        for n, path in enumerate(path for path, results in found.items() if results.kind == kind):
            runs.append(Shown(str(path.relative_to(above)), found[path], COLOURS[n % len(COLOURS)]))
    return runs


def _page(runs: list[Shown]) -> str:
    body = ["<h1>Did it work?</h1>", *map(_verdict, runs)]
    for kind, title in TITLES.items():
        if alike := [shown for shown in runs if shown.results.kind == kind]:
            names = " &nbsp; ".join(f'<b style="color:{each.colour}">{_text(each.name)}</b>' for each in alike)
            body += [f'<h2>{title}</h2><p>{names} &nbsp; <span class="faint">{LEGEND}</span></p>', _curves(kind, alike)]
            body += [part(shown) for part in (_time, _answers) for shown in alike] + [_flags(alike)]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>Tercet: {_text(', '.join(shown.name for shown in runs))}</title><style>{STYLE}</style></head>\n"
        "<body><main>\n" + "\n".join(body) + "\n</main></body></html>\n"
    )


def _verdict(shown: Shown) -> str:
    results = shown.results
    verdict = verdict_of(results)
    state = (
        f"{results.last_step:,} steps" if results.is_finished else f"<b>unfinished</b>, at step {results.last_step:,}"
    )
    lines = [f"<p>{_text(line)}</p>" for line in verdict.details + best_actor_lines(results.folder)]
    lines += [f'<p class="warning"><b>Warning.</b> {_text(line)}</p>' for line in verdict.warnings]
    return (
        f'<section class="verdict {verdict.outcome}"><small><b>{_text(shown.name)}</b> · {TITLES[results.kind]} · '
        f'{state}</small><p class="headline">{_text(verdict.headline)}</p>{"".join(lines)}</section>'
    )


def _curves(kind: str, runs: list[Shown]) -> str:
    sections = []
    for section, titles in DASHBOARDS[kind].items():
        charts = [_chart(title, names, runs) for title, names in titles.items()]
        if kind == "rlhf" and section == "Learning":
            charts.insert(2, _reward_against_kl(runs))
        if any(charts):
            sections.append(f'<h3>{section}</h3><div class="charts">{"".join(charts)}</div>')
    return "\n".join(sections)


def _chart(title: str, names: list[str], runs: list[Shown]) -> str:
    is_share = names[0].endswith(("_share", "_fraction", "accuracy", "repetition"))
    return plots.chart(title, [_line(shown, name) for name in names for shown in runs], is_share=is_share)


def _reward_against_kl(runs: list[Shown]) -> str:
    axes = ("reward/mean", "kl/sequence"), ("eval/reward", "eval/kl")
    return plots.chart("Reward against KL", [_line(shown, *pair) for pair in axes for shown in runs], "nats per answer")


def _line(shown: Shown, y: str, x: str = "step") -> plots.Line:
    return plots.Line(shown.results.series(y, x), shown.colour, held_out=y.startswith("eval/"))


def _plot(runs: list[Shown]) -> str:
    runs = [shown for shown in runs if shown.results.kind == "rlhf"]
    charts = [_chart(title, names, runs) for title, names in DASHBOARDS["rlhf"]["Learning"].items()]
    if not any(charts):
        raise UsageError("--plot_path draws step 3's curves, and none of these runs has any. Leave it out.")
    names = [(shown.name, shown.colour) for shown in runs] if len(runs) > 1 else []
    return plots.figure(list(filter(None, charts)), [*names, (LEGEND, plots.FAINT)])


def _time(shown: Shown) -> str:
    def seconds(name: str) -> float:
        return sum(value for _, value in shown.results.series(f"perf/{name}_seconds"))

    parts = {title: seconds(name) for name, title in PHASES.items()}
    rest = "The rest of a step" if any(parts.values()) else "Training"
    parts |= {rest: seconds("step") - sum(parts.values()), "Evaluation": seconds("evaluation")}
    if not (total := sum(parts.values())):
        return ""
    rows = "".join(
        f'<tr><td>{title}</td><td><div class="bar" style="width:{value / total:.1%};background:{shown.colour}"></div>'
        f"</td><td>{_duration(value)} · {value / total:.0%}</td></tr>"
        for title, value in parts.items()
        if value > 0
    )
    heading = f"Where the time went <small>· {_text(shown.name)}, {_duration(total)} without loading and saving</small>"
    return f'<h3>{heading}</h3><table class="time">{rows}</table>'


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 600 else str(timedelta(seconds=round(seconds)))


def _answers(shown: Shown) -> str:
    """Evenly spaced among the held-out prompts, and so not picked by how they came out."""
    if not (answers := shown.results.answers()):
        return ""
    before, after = (row["step"] for row in answers[0])
    head = f"<tr><th>Prompt</th><th>Before, at step {before}</th><th>After, at step {after}</th></tr>"

    def table(indices: list[int]) -> str:
        pairs = (answers[index] for index in indices)
        rows = (f"<tr><td>{_block(old['prompt'])}</td>{_answer(old)}{_answer(new)}</tr>" for old, new in pairs)
        return f"<table>{head}{''.join(rows)}</table>"

    first = evenly_spaced(range(len(answers)), SHOWN_ANSWERS)
    more = evenly_spaced([index for index in range(len(answers)) if index not in first], FOLDED_ANSWERS)
    folded = f"<details><summary>{len(more)} more</summary>{table(more)}</details>" if more else ""
    heading = f"Held-out answers <small>· {_text(shown.name)}, {len(first)} of {len(answers):,}</small>"
    return f"<h3>{heading}</h3>{table(first)}{folded}"


def _answer(row: Record) -> str:
    scores = (f"{name} {number(row[key])}" for name, key in (("reward", "score"), ("judge", "judge")) if key in row)
    return f"<td>{_block(row['answer'])}<small>{' · '.join(scores)}</small></td>"


def _flags(runs: list[Shown]) -> str:
    """Of several runs, the flags in which they differ."""
    names = dict.fromkeys(name for shown in runs for name in shown.results.flags)
    values = {name: [str(shown.results.flags.get(name)) for shown in runs] for name in names}
    rows = "".join(
        f"<tr><td>{_text(str(name))}</td>{''.join(f'<td>{_text(value)}</td>' for value in row)}</tr>"
        for name, row in values.items()
        if len(runs) == 1 or len(set(row)) > 1
    )
    head = "".join(f"<th>{_text(shown.name)}</th>" for shown in runs)
    title = "Flags" if len(runs) == 1 else "Flags that differ"
    return f"<details><summary>{title}</summary><table><tr><th></th>{head}</tr>{rows}</table></details>"


def _block(text: str) -> str:
    """It keeps its lines. Of a very long text, it keeps both ends."""
    if (extra := len(text) - SHOWN_CHARACTERS) > 0:
        text = f"{text[: SHOWN_CHARACTERS // 2]}\n[{extra:,} more characters]\n{text[-SHOWN_CHARACTERS // 2 :]}"
    return '<div class="text">' + _text(text.strip("\n").expandtabs(4), "\n") + "</div>"


def _text(text: str, keep: str = "") -> str:
    return html.escape(printable(text, keep))
