"""Write docs/results.md and its plots from the files in benchmarks/results."""

import argparse
import json
import re
from pathlib import Path

from matplotlib.figure import Figure

from .results import FOLDER, SIMULATOR, file_stem

HEADER = """# Results

`python -m benchmarks.report` writes this page from `benchmarks/results/`. The methods are
in [benchmarks.md](benchmarks.md). "Relative" is a row's time over that of the case's
first row, so a figure above 1 is a win for fastformer and one below 1 is a loss.
"""
SIMULATED = """\
No GPU took part. These are counts, and the time that the host spends asking for the work, without a
real driver's share. They say nothing about how long a GPU would take.
"""
MOST_PANELS = 24  # a group with more cases is easier to read as a table


def milliseconds(rows: dict) -> dict[str, float]:
    """Each row's time, all on one clock: the GPU's for a kernel, and the wall's for a model.

    A kernel that waits for the device has no GPU time, so its whole case goes by the wall.
    """
    timed = {name: row for name, row in rows.items() if row.keys() & {"wall_ms", "host_ms"}}
    rates = {"share_of_matrix_rate", "share_of_copy_rate"}
    if all("gpu_ms" in row and row.keys() & rates for row in timed.values()):
        return {name: row["gpu_ms"] for name, row in timed.items()}
    return {name: row.get("wall_ms", row.get("host_ms")) for name, row in timed.items()}


def cell(name: str, value: object) -> str:
    if isinstance(value, float):
        return (
            f"{value:.1%}"
            if name.startswith("share")
            else f"{value:,.0f}"
            if value >= 1000
            else f"{value:.3g}"
        )
    return "" if value is None else str(value).replace("|", "/")


def table(cases: dict) -> list[str]:
    rows = []
    for case, entry in cases.items():
        times = milliseconds(entry["rows"])
        first = times.get(next(iter(entry["rows"])))
        for name, row in entry["rows"].items():
            relative = {"relative": times[name] / first} if first and name in times else {}
            rows.append({"case": case, "implementation": name, **relative, **row})
            case = ""
    columns = [*dict.fromkeys(name for row in rows for name in row)]
    lines = [[name.replace("_", " ") for name in columns], ["---"] * len(columns)]
    lines += [[cell(name, row.get(name)) for name in columns] for row in rows]
    return [f"| {' | '.join(line)} |" for line in lines]


def over_best_peer(entry: dict) -> float | None:
    return entry["rows"].get("fastformer", {}).get("over_best_peer")


def plot_ratios(cases: dict, title: str, path: Path) -> bool:
    """One bar for each case that is judged against its best peer. They are too many for `plot`."""
    ratios = {case: ratio for case, entry in cases.items() if (ratio := over_best_peer(entry))}
    if not ratios:
        return False
    figure = Figure((10, 0.8 + 0.2 * len(ratios)), layout="constrained")
    figure.suptitle(f"{title}: our time over the best peer's, shorter is better")
    axes = figure.add_subplot()
    colours = ["#0072b2" if ratio <= 1 else "#d55e00" for ratio in ratios.values()]
    axes.bar_label(axes.barh([*ratios], [*ratios.values()], color=colours), fmt="%.2f", padding=3)
    axes.axvline(1, color="#999999", linewidth=1, zorder=0)
    axes.set(ylim=(len(ratios), -1), xticks=[0, 0.5, 1])
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=80)
    return True


def plot(groups: dict, device: str, path: Path) -> bool:
    timed = {
        f"{group}\n{case}": milliseconds(entry["rows"])
        for group, cases in groups.items()
        if len(cases) <= MOST_PANELS and not any(map(over_best_peer, cases.values()))
        for case, entry in cases.items()
    }
    timed = {title: times for title, times in timed.items() if len(times) > 1}
    if not timed:
        return False
    height = -(-len(timed) // 2)
    figure = Figure(
        (10, 0.4 + height * (0.9 + 0.22 * max(map(len, timed.values())))), layout="constrained"
    )
    figure.suptitle(f"{device}: milliseconds, shorter is better")
    for index, (title, times) in enumerate(timed.items(), 1):
        axes = figure.add_subplot(height, 2, index)
        colours = ["#0072b2" if name.startswith("fastformer") else "#999999" for name in times]
        axes.bar_label(
            axes.barh([*times], [*times.values()], color=colours),
            [cell("", ms) for ms in times.values()],
            padding=3,
        )
        axes.set_title(title, fontsize=9, loc="right")
        axes.set(xlim=(0, 1.2 * max(times.values())), xticks=[])
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=80)
    return True


def describe(case: str, environment: dict) -> str:
    parts = [f"{name} {version}" for name, version in environment["versions"].items()]
    if "thread" not in case:  # or else the case has chosen its own number
        threads = environment["threads"]
        parts.insert(0, f"{threads} CPU thread{'s' * (threads != 1)}")
    return f"{', '.join(parts)}, commit {environment['commit']}."


def tables(cases: dict) -> list[str]:
    """One for each environment, which stands below it."""
    alike: dict[str, dict] = {}
    for case, entry in cases.items():
        alike.setdefault(describe(case, entry["environment"]), {})[case] = entry
    return [line for footer, own in alike.items() for line in (*table(own), "", footer, "")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=FOLDER)
    parser.add_argument("--docs", type=Path, default=FOLDER.parents[1] / "docs")
    args, lines = parser.parse_args(), [HEADER]
    for path in sorted(args.results.glob("*.json")):
        groups = json.loads(path.read_text())
        device = next(
            e["environment"]["device"] for cases in groups.values() for e in cases.values()
        )
        lines += [f"## {re.sub(r'[(](R|TM)[)]', '', device)}", ""]
        if path.stem == SIMULATOR:
            lines += [SIMULATED]
        elif plot(groups, device, args.docs / f"{path.stem}.png"):
            lines += [f"![Times on {device}]({path.stem}.png)", ""]
        for group, cases in groups.items():
            lines += [f"### {group}", ""]
            image = file_stem(f"{path.stem} {group}") + ".png"
            if plot_ratios(cases, group, args.docs / image):
                lines += [f"![Our time over the best peer's]({image})", ""]
            lines += tables(cases)
    (args.docs / "results.md").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
