# shellcheck shell=bash
# What the scripts in this folder share.

log() { printf '%s\n' "$0: $*" >&2; }

die() {
  log "$@"
  exit 1
}

has() { type -P "$1" >/dev/null; }

# Names every missing program at once, so that one install is enough.
need() {
  local program missing=
  for program; do has "$program" || missing+=" $program"; done
  [[ -z $missing ]] || die "please install:$missing"
}

# Prints an absolute path. Unlike realpath, it keeps symbolic links and accepts a path that does not
# exist yet.
absolute() { if [[ $1 == /* ]]; then printf '%s\n' "$1"; else printf '%s\n' "$PWD/$1"; fi; }

# usage [ARGUMENT]: prints the script's opening comment, and exits 0 only if help was asked for.
usage() {
  local print='2,/^[^#]/s/^# \?//p'
  case ${1:-} in
    -h | --help) sed -n "$print" "$0" && exit ;;
    *) sed -n "$print" "$0" >&2 && exit 2 ;;
  esac
}
