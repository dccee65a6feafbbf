"""The help's lists of built-in losses, optimizers and schedules, taken from their registries."""

import textwrap
from collections.abc import Collection

HELP_WIDTH = 78
TASK_BY_LINK = {"identity": "regression", "log": "regression with a log link", "proportion": "proportions"}


def format_choices(flags: Collection[str]) -> str:
    """Return a section of the help for each of ``--loss``, ``--optimizer`` and ``--learning-rate`` in ``flags``."""
    from schuss.formulas.losses import Loss
    from schuss.formulas.optimizers import Optimizer
    from schuss.formulas.schedules import Schedule

    losses_by_task: dict[str, list[str]] = {}
    for name, loss in Loss.registry.items():
        task = TASK_BY_LINK.get(loss.link, "classification")
        losses_by_task.setdefault(task, []).append(name)
    schedules = [schedule.format_usage("X") for schedule in Schedule.registry.values()]
    sections = {
        "--loss": ("losses", [f"{task}: {', '.join(names)}" for task, names in losses_by_task.items()]),
        "--optimizer": ("optimizers", [", ".join(Optimizer.registry), "With parameters: adamw:weight_decay=0.1"]),
        "--learning-rate": ("schedules", [*schedules, "Each name=X may be left out."]),
    }
    lines = []
    for flag, (title, entries) in sections.items():
        if flag in flags:
            lines.append(f"\n{title} ({flag}):")
            lines += [
                textwrap.fill(entry, HELP_WIDTH, initial_indent="  ", subsequent_indent="    ") for entry in entries
            ]
    return "".join(f"{line}\n" for line in lines)
