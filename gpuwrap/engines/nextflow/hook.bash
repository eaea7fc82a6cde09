# BASH_ENV for a Nextflow run. It leads each task to a shim at the moment of its launch: after
# beforeScript, modules and Conda have had their way with PATH, and also if it has no container.

if [[ -r ${GPUWRAP_NEXTFLOW_BASH_ENV-} ]]; then
    source "$GPUWRAP_NEXTFLOW_BASH_ENV"
fi

gpuwrap_main() {
    # The config lists the tasks that it sees. One that it has missed is to be reported too.
    if [[ ! -f ${NXF_CHDIR:-$PWD}/.command.gpuwrap ]]; then
        printf '%s\n' "${NXF_CHDIR:-$PWD}" >> "$GPUWRAP_NEXTFLOW/tasks"
    fi
    eval "gpuwrap_$(declare -f nxf_launch)"
    if [[ $(declare -f nxf_main) == *NXF_BOXID=* ]]; then
        nxf_launch() {
            PATH=$GPUWRAP_NEXTFLOW/shims:$PATH gpuwrap_nxf_launch
        }
    else
        # Nextflow signals the whole tree. With the trap, the shell that holds the lease stays
        # for as long as the task takes to wind up.
        nxf_launch() {
            "$GPUWRAP_NEXTFLOW/shims/exec" "$BASH" -c \
                "$(declare -f gpuwrap_nxf_launch); trap : TERM; gpuwrap_nxf_launch"
        }
    fi
    nxf_main
}

# A task's .command.run ends by calling the function that its first argument names. It is known by
# its text, since a scheduler runs a copy under another name.
if [[ $# == 0 && -f $0 ]] && grep -qsxF 'NXF_ENTRY=${1:-nxf_main}' -- "$0"; then
    set -- gpuwrap_main
    if [[ ${GPUWRAP_NEXTFLOW_BASH_ENV-} ]]; then
        BASH_ENV=$GPUWRAP_NEXTFLOW_BASH_ENV
    else
        unset BASH_ENV
    fi
fi
