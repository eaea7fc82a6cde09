#!/bin/sh
# Install gpuwrap into .venv, then have six tasks share two GPUs.
#
#   DEMO_IMAGE   an image with sh, date and sleep (default: busybox, which the runtime may pull)
#   GPUWRAP      an installed gpuwrap to show, in place of installing this checkout
set -eu

if [ -z "${GPUWRAP:-}" ]; then
    checkout=$(cd "$(dirname "$0")/.." && pwd)
    echo "Installing gpuwrap into $checkout/.venv"
    "$checkout/examples/install.sh" --editable .
    GPUWRAP=$checkout/.venv/bin/gpuwrap
fi

# Two real GPUs from the caller's pool if there are any. With no driver, any names will do.
if "$GPUWRAP" -n 2 --pool stand-in-a,stand-in-b --dry-run exec true >/dev/null 2>&1; then
    GPUWRAP_POOL=stand-in-a,stand-in-b
    echo "This machine has no GPU driver. Using two stand-ins: $GPUWRAP_POOL"
elif found=$("$GPUWRAP" -n all --dry-run exec true 2>&1); then
    GPUWRAP_POOL=$(echo "$found" | sed -n 's/.*GPUWRAP_GRANTED=\([^ ]*\).*/\1/p' | cut -d, -f1,2)
    echo "Using real GPUs: $GPUWRAP_POOL"
else
    echo "$found" >&2
    exit 1
fi
export GPUWRAP_POOL

image=${DEMO_IMAGE:-busybox}
[ -e "$image" ] && apptainer_image=$image || apptainer_image=docker://$image

# The first runtime that starts a container with a GPU attached, else the host.
for runtime in docker podman apptainer singularity host; do
    case $runtime in
        docker | podman) set -- "$runtime" run --rm --network none --gpus all "$image" ;;
        apptainer | singularity) set -- "$runtime" --silent exec --nv "$apptainer_image" ;;
        host) set -- exec ;;
    esac
    if [ "$runtime" = host ]; then
        echo "No container runtime could start $image with a GPU. Running on the host."
    elif timeout 90 "$GPUWRAP" "$@" true >/dev/null 2>&1 </dev/null; then
        echo "Running in $runtime containers."
        break
    fi
done

printf '\nStarting six at once: gpuwrap %s ...\n' "$*"
task='echo "$(date +%T) task $0 starts on $GPUWRAP_GRANTED"; sleep 1; echo "$(date +%T) task $0 ends"'
started=
for number in 1 2 3 4 5 6; do
    "$GPUWRAP" --quiet "$@" sh -c "$task" "$number" &
    started="$started $!"
done
for pid in $started; do wait "$pid"; done
echo "All six are done. Try: $GPUWRAP --help"
