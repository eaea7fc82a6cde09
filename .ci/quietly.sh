# Run a command, and show its output only if it fails.
quietly() {
    local log
    log=$("$@" 2>&1) || { printf '%s\n' "$log" >&2; return 1; }
}
