#!/bin/sh
# Make .venv at the top of the checkout, if it is not there, and `pip install` the arguments into it.
set -eu
cd "$(dirname "$0")/.."

if [ ! -x .venv/bin/pip ]; then
    for python in python3 python3.14 python3.13 python3.12 python3.11 ""; do
        [ -n "$python" ] || { echo "gpuwrap needs Python 3.11 or newer on PATH" >&2; exit 1; }
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    "$python" -m venv .venv
fi
log=$(.venv/bin/python -m pip install "$@" 2>&1) || { printf '%s\n' "$log" >&2; exit 1; }
