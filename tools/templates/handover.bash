# From a runtime's name on, or a program's after `exec`, the line is that program's to complete.
_gpuwrap() {
  local at wraps=
  for ((at = 1; at < COMP_CWORD; at++)); do
    case ${COMP_WORDS[at]} in
      = | :) ((at++)) ;;  # Bash splits --gpus=a100:2 at both.
      @VALUED@) [[ ${COMP_WORDS[at + 1]} == = ]] || ((at++)) ;;
      -*) ;;
      @WRAPPERS@) [[ $wraps ]] && break; wraps=1 ;;
      *) break ;;
    esac
  done
  ((at > COMP_CWORD)) && return  # An option's value.

  if ((at < COMP_CWORD)); then
    case ${COMP_WORDS[at]##*/} in @RUNTIMES@) wraps=1 ;; esac
  fi
  if [[ $wraps && ${COMP_WORDS[at]} != -* ]]; then
    if declare -F _command_offset >/dev/null; then
      _command_offset "$at"
    else
      compopt -o default  # Without bash-completion, file names are all there is.
    fi
  else
    local COMP_WORDS=(gpuwrap "${COMP_WORDS[@]:at}") COMP_CWORD=$((COMP_CWORD - at + 1))
    _shtab_gpuwrap
  fi
}

complete -F _gpuwrap gpuwrap
