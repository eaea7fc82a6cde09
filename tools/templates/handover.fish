# From a runtime's name on, or a program's after `exec`, the line is that program's to complete.
# This prints that part of it, and fails if there is none.
function __gpuwrap_wrapped
  set -l words (commandline -opc)[2..]
  set -l wraps false
  while set -q words[1]
    if contains -- $words[1] @VALUED@
      set -q words[2]; or return 1
      set -e words[1]
    else if not $wraps; and contains -- $words[1] @WRAPPERS@
      set wraps true
    else if not string match -q -- '-*' $words[1]
      contains -- (string replace -r '.*/' '' -- $words[1]) @RUNTIMES@; and set wraps true
      break
    end
    set -e words[1]
  end
  $wraps; and printf '%s ' (string escape -- $words); and commandline -ct
end

complete -c gpuwrap -n '__gpuwrap_wrapped >/dev/null' \
  -a '(complete -C (__gpuwrap_wrapped | string collect))'
