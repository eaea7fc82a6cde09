"""Print the figures."""

from speed import costs
from speed.costs import Case

_NAME_WIDTH = 54


def row(what, figure, unit="ms", baseline=None):
    ratio = f"{figure / baseline:.2f}x" if baseline else ""
    print(f"  {what:{_NAME_WIDTH}}{figure:10.4g} {unit:8}{ratio}".rstrip(), flush=True)


def heading():
    print(f"  {'in units':{_NAME_WIDTH}}" + "".join(f"{name:>10}" for name in costs.Cost._fields))


def cells(name, *figures):
    print(f"  {name:{_NAME_WIDTH}}" + "".join(f"{each:10.2f}" for each in figures), flush=True)


def cost(name, own, unit):
    elapsed, processor, helpers = own
    cells(name, elapsed / unit.elapsed, processor / unit.processor, helpers / unit.processor)


def in_units(node, rows, runs):
    """Print what each case costs, less its bare one, if it has one, and return those costs.

    `rows` maps a name to `(case, bare)`. The unit is measured in turn with them.
    """
    cases = [Case(costs.UNIT)]
    for case in (case for pair in rows.values() for case in pair):
        if case and case not in cases:
            cases.append(case)
    measured = costs.medians(node, cases, runs)
    unit, added = measured[0], {}
    for name, (case, bare) in rows.items():
        own = measured[cases.index(case)]
        added[name] = own.minus(measured[cases.index(bare)]) if bare else own
        cost(name, added[name], unit)
    cells("(the unit, in ms)", unit.elapsed, unit.processor)
    return added
