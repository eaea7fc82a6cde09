"""`gpuwrap doctor`: would a launch work here, and if not, what is the remedy?"""

import json

from gpuwrap import console, runtimes
from gpuwrap.cli.commands import Call
from gpuwrap.console import quoted
from gpuwrap.doctor.checks import Checks
from gpuwrap.errors import Refusal
from gpuwrap.gpus import pool
from gpuwrap.ledger import folder
from gpuwrap.settings import config
from gpuwrap.settings.options import TABLE
from gpuwrap.settings.request import PRIORITIES
from gpuwrap.settings.sources import Sources, strongest
from gpuwrap.settings.units import show_size
from gpuwrap.settings.values import Settings

JSON_VERSION = 1


def run(call: Call) -> None:
    as_json = call.switch("json")
    runtime = "".join(call.operands).strip().lower()
    if call.operands and runtime not in runtimes.main_names():
        names = ", ".join(runtimes.main_names())
        raise Refusal(f"{quoted(call.operands[0])} is not a runtime", f"Give one of {names}.")
    launches, image = call.switch("launch"), call.options.get("image", "").strip()
    if image and not launches:
        raise Refusal("--image is for --launch", "Add that, or leave --image out.")

    checks, chosen, effective = Checks(), None, []
    with checks.step("settings", "Correct the setting, or remove it."):
        effective = _effective(call.sources)
        chosen = call.sources.settings()
    if chosen:
        defaults = _defaults(chosen)
        effective = [(key, text or defaults.get(key, ""), at) for key, text, at in effective]
        checks.run(chosen, runtime, may_launch=bool(launches))
        if launches:
            checks.launch(chosen, image)

    if as_json:
        console.report(_as_json(checks, effective))
    else:
        from gpuwrap.doctor import screen  # Slow to load.

        verbose = chosen and chosen.verbosity >= console.VERBOSE
        shown = [row for row in effective if verbose or row[2] != "default"]
        console.report(screen.draw(checks, shown).render())
    if not checks.passed:
        raise SystemExit(1)


def _effective(sources: Sources) -> list[tuple[str, str, str]]:
    """Each setting's key, value and origin. One that nothing sets has an empty value."""
    is_restricted = pool.is_restricted(sources.environment)
    defaults = [
        each for each in sources.defaults if not (each.entry.name == "pool" and is_restricted)
    ]
    counting = strongest([*defaults, *sources.explicit])
    rows = []
    for entry in filter(lambda each: each.variable, TABLE):
        choice = counting.get(entry.name)
        rows.append(
            (entry.key, choice.text.strip(), choice.origin)
            if choice
            else (entry.key, "", "default")
        )
    rows.append(("state_dir", *folder.chosen(sources.environment)))
    for key in config.POLICY_KEYS:
        origin = config.SYSTEM if key in sources.system else "default"
        rows.append((key, sources.system.get(key, "").rstrip(","), origin))
    return rows


def _defaults(chosen: Settings) -> dict[str, str]:
    """The default values, by key. The keys that are left out have no effect until they are set."""
    return {
        **{entry.key: "false" for entry in TABLE if not entry.value},
        "gpus": str(chosen.fallback.size),
        "busy_above": "off" if chosen.tolerance is None else show_size(chosen.tolerance),
        "timeout_status": str(chosen.timeout_status),
        "priority": PRIORITIES[chosen.priority],
    }


def _as_json(checks: Checks, effective: list[tuple[str, str, str]]) -> str:
    document = {
        "version": JSON_VERSION,
        "ok": checks.passed,
        "findings": [
            {"check": check, "level": level, "text": text, "remedy": remedy or None}
            for check, findings in checks.findings.items()
            for level, text, remedy in findings
        ],
        "settings": [
            {"name": name, "value": value or None, "origin": origin}
            for name, value, origin in effective
        ],
    }
    return json.dumps(document, indent=2)
