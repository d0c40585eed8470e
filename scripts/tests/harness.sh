# shellcheck shell=bash
# Runs a script's `test_*` functions, each in a subshell and an empty folder of its own.

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." >/dev/null && pwd)
# shellcheck source=scripts/lib.sh
source "$scripts/lib.sh"

readonly WAIT_SECONDS=60

# expect COMMAND...: fails the test unless COMMAND succeeds.
expect() { "$@" || die "expected: $*"; }

not() { ! "$@"; }

# eventually COMMAND...: polls until COMMAND succeeds.
eventually() {
  local deadline=$((SECONDS + WAIT_SECONDS))
  until "$@"; do
    ((SECONDS < deadline)) || die "waited $WAIT_SECONDS s for: $*"
    sleep 0.05
  done
}

# exits STATUS COMMAND...: expects COMMAND to exit with STATUS, and leaves its output in the files
# `stdout` and `stderr`.
exits() {
  local status=0
  "${@:2}" >stdout 2>stderr || status=$?
  ((status == $1)) || die "exit status $status, not $1, from: ${*:2}"
}

stderr_has() { grep -qF -- "$1" stderr; }

is_empty() { [[ -z $(ls -A "$1") ]]; }

# mock FILE: makes a program out of the shell code on standard input.
mock() {
  mkdir -p "$(dirname "$1")"
  { echo "#!$BASH" && cat; } >"$1"
  chmod +x "$1"
}

end_jobs() {
  local job
  for job in $(jobs -pr); do kill "$job" 2>/dev/null || true; done
  wait
}

# Skips the tests if there is no Python, which they use for HTTP servers on loopback.
needs_python() {
  has python3 && return
  [[ ${CI:-} != true ]] || die "please install: python3"
  log "skipped, as there is no python3"
  exit 0
}

run_tests() {
  local test status passed=0 failed=0
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  for test in $(compgen -A function test_); do
    mkdir "$work/$test"
    # As the condition of an `if`, the subshell would ignore `set -e`.
    set +e
    (
      set -e
      trap end_jobs EXIT
      cd "$work/$test"
      "$test"
    ) </dev/null >"$work/output" 2>&1
    status=$?
    set -e
    if ((status == 0)); then
      echo "ok      ${test#test_}"
      passed=$((passed + 1))
    else
      echo "FAILED  ${test#test_}"
      cat "$work/output" "$work/$test/stderr" 2>/dev/null | sed 's/^/        /' || true
      failed=$((failed + 1))
    fi
  done
  echo "$passed passed, $failed failed"
  ((failed == 0))
}
