# From a runtime's name on, or a program's after `exec`, the line is that program's to complete.
_gpuwrap() {
  local at wraps=
  local -A opt_args
  for ((at = 2; at < CURRENT; at++)); do
    case $words[at] in
      @VALUED@) ((at++)) ;;
      -*) ;;
      @WRAPPERS@) [[ -n $wraps ]] && break; wraps=1 ;;
      *) break ;;
    esac
  done
  ((at > CURRENT)) && ((at -= 2))  # An option's value, which needs its option for the hint.

  if ((at < CURRENT)); then
    case ${words[at]:t} in @RUNTIMES@) wraps=1 ;; esac
  fi
  words=("${(@)words[at,-1]}")
  ((CURRENT -= at - 1))
  if [[ -n $wraps && $words[1] != -* ]]; then
    _normal
  else
    words=(gpuwrap "${(@)words}")
    ((CURRENT += 1))
    _shtab_gpuwrap
  fi
}

if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
  _gpuwrap "$@"
else
  compdef _gpuwrap gpuwrap
fi
