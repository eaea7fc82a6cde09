"""Add up the output of several soaks: `PYTHONPATH=tests python -m soak.total LOG...`."""

import re
import sys
from pathlib import Path

from soak.tally import Tally


def main():
    tally = Tally()
    for line in (line for log in sys.argv[1:] for line in Path(log).read_text().splitlines()):
        if row := re.fullmatch(r"\| (.+?) \| ([\d,]+) \| (.*) \|", line):
            heading, total, parts = row.groups()
            kinds = re.findall(r"(.+?) ([\d,]+)(?: \([\d.]+%\))?(?:, |$)", parts)
            for kind, count in kinds or [("", total)]:
                tally.count(heading, kind, int(count.replace(",", "")))
    print(*tally.rows(), sep="\n")


if __name__ == "__main__":
    main()
