#!/bin/sh
# Install or upgrade gpuwrap for all users: sudo ./install.sh
set -eu
umask 022
usage='usage: install.sh [--prefix DIR] [--python PROGRAM | --conda PROGRAM] [--uninstall]'
checkout=$(cd "$(dirname "$0")" && pwd)
# These are linked from gpuwrap's own environment, to where shells and man look for them.
linked='bin/gpuwrap share/man/man1/gpuwrap.1 share/bash-completion/completions/gpuwrap
    share/zsh/site-functions/_gpuwrap share/fish/vendor_completions.d/gpuwrap.fish'
# On Debian, fish does not look under /usr/local.
for_fish=/etc/fish/completions/gpuwrap.fish

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

# Run a command, and show its output only if it fails.
quietly() {
    log=$("$@" 2>&1) || fail "$log" "install.sh: this failed: $*"
}

# Print why a Python cannot serve all users, or nothing if it can.
fault_of() {
    "$1" -I - 2>/dev/null <<'END' || echo "it does not run"
import importlib.util, pathlib, sys

folders = pathlib.Path(sys.base_prefix, "bin").resolve().parents
closed = [folder for folder in folders if not folder.stat().st_mode & 0o001]
if sys.version_info < (3, 11):
    print("it is %d.%d" % sys.version_info[:2])
elif closed:
    print("other users cannot enter %s" % closed[-1])
elif not importlib.util.find_spec("ensurepip"):
    print("its venv module is not installed")
END
}

make_environment() {
    faults=
    if [ -z "$conda" ]; then
        [ -z "$python" ] || set -- "$python"
        [ $# -gt 0 ] || set -- /usr/bin/python3 python3 python3.14 python3.13 python3.12 python3.11
        for each; do
            [ -n "$python" ] || command -v "$each" >/dev/null || continue
            fault=$(fault_of "$each")
            if [ -z "$fault" ]; then
                quietly "$each" -I -m venv --clear "$home"
                return
            fi
            faults="$faults
  $each: $fault"
        done
    fi
    if [ -z "$python$conda" ]; then
        conda=$(command -v micromamba || command -v mamba || command -v conda || true)
    fi
    [ -n "$conda" ] || fail "install.sh: gpuwrap needs Python 3.11 or newer, with venv$faults" \
        "On Debian or Ubuntu 24.04, install python3-venv. On RHEL 9, install python3.12." \
        "Or take a Python from conda-forge: --conda PATH, with the path of micromamba or conda."
    rm -rf "$home"
    quietly "$conda" create --yes --copy --prefix "$home" --override-channels -c conda-forge \
        python=3.12 pip
}

is_own_link() {
    [ "$(readlink "$prefix/$1")" = "$home/$1" ]
}

install() {
    for file in $linked; do
        if [ -e "$prefix/$file" ] && ! is_own_link "$file"; then
            fail "install.sh: $prefix/$file is from another installation" "Uninstall that first."
        fi
    done
    # An upgrade keeps the environment, since running jobs' keepers and the shims use it.
    if [ -n "$python$conda" ] || ! "$home/bin/python" -I -m pip --version >/dev/null 2>&1; then
        make_environment
    fi
    quietly "$home/bin/python" -I -m pip install --compile "$checkout"
    chmod -R a+rX "$home"
    for file in $linked; do
        mkdir -p "$(dirname "$prefix/$file")"
        ln -sfn "$home/$file" "$prefix/$file"
    done
    if [ "$prefix" = /usr/local ] && [ -d /etc/fish ] && [ ! -e $for_fish ]; then
        mkdir -p /etc/fish/completions
        ln -sf "$home/share/fish/vendor_completions.d/gpuwrap.fish" $for_fish
    fi
    version=$("$prefix/bin/gpuwrap" --version)
    echo "installed $version as $prefix/bin/gpuwrap"
}

uninstall() {
    for file in $linked; do
        if is_own_link "$file"; then rm "$prefix/$file"; fi
    done
    case $(readlink $for_fish) in "$home"/*) rm $for_fish ;; esac
    for file in "$prefix"/bin/*; do
        if [ -f "$file" ] && head -c 64 "$file" | grep -qa '^# A gpuwrap shim\.' &&
            grep -qF "$home/" "$file"; then
            rm "$file"
        fi
    done
    if grep -qsF "$home/" "$prefix/bin/.gpuwrap-nextflow/gpuwrap-exec"; then
        rm -r "$prefix/bin/.gpuwrap-nextflow"
        # Users' Nextflow configs include this file, and would fail without it.
        echo '// gpuwrap has been uninstalled.' >"$prefix/bin/gpuwrap.config"
    fi
    rm -rf "$home"
    echo "removed gpuwrap from $prefix; its state folder and /etc/gpuwrap.toml are kept"
}

prefix=/usr/local python='' conda='' action=install
while [ $# -gt 0 ]; do
    case $1 in
    --prefix=* | --python=* | --conda=*)
        option=$1
        shift
        set -- "${option%%=*}" "${option#*=}" "$@"
        continue
        ;;
    --prefix | --python | --conda) [ -n "${2-}" ] || fail "install.sh: $1 needs a value" "$usage" ;;
    esac
    case $1 in
    --prefix) prefix=${2%/} && shift ;;
    --python) python=$2 && shift ;;
    --conda) conda=$2 && shift ;;
    --uninstall) action=uninstall ;;
    -h | --help) echo "$usage" && exit ;;
    *) fail "install.sh: unknown option $1" "$usage" ;;
    esac
    shift
done
[ -z "$python" ] || [ -z "$conda" ] || fail "install.sh: give --python or --conda, not both"
[ -z "$conda" ] || command -v "$conda" >/dev/null || fail "install.sh: there is no program $conda"
case $prefix in /*) ;; *) fail "install.sh: --prefix must be an absolute path below /" ;; esac

home=$prefix/lib/gpuwrap
if [ -n "$(ls -A "$home" 2>/dev/null)" ] && [ ! -e "$home/pyvenv.cfg" ] &&
    [ ! -d "$home/conda-meta" ]; then
    fail "install.sh: $home exists, and is no Python environment" "Move it away."
fi
[ $action = install ] || [ -d "$home" ] || fail "install.sh: gpuwrap is not installed in $home"
if ! mkdir -p "$prefix/lib" 2>/dev/null || [ ! -w "$prefix/lib" ]; then
    fail "install.sh: cannot write to $prefix/lib" "Run it with sudo, or give another --prefix."
fi
$action
