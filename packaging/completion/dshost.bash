# shellcheck shell=bash
# Completion for dshost, which finds the candidates itself in the plugins' manifests.
_dshost() {
  # shellcheck disable=SC2034 # _init_completion sets prev too
  local words cword cur prev program=$1
  _init_completion -n =: || return
  __expand_tilde_by_ref program
  mapfile -t COMPREPLY < <("$program" complete "${words[@]:1:cword}" 2>/dev/null)
  # Of --name=value, readline replaces only the value.
  COMPREPLY=("${COMPREPLY[@]#*=}")
}
complete -o default -F _dshost dshost
