# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# Turns a case's status and log into counts. A case's files are STEM.log and STEM.result, where
# STEM is LOGS/PLACE/CASE.

# Prints "passed failed skipped" as the log states them: in its last line, or in GoogleTest's summaries.
counts_in_log() {
  awk '
    /^\[  PASSED  \] [0-9]+ tests?\./ { passed += $4; summaries++ }
    /^\[  FAILED  \] [0-9]+ tests?, listed/ { failed += $4 }
    /^\[  SKIPPED \] [0-9]+ tests?, listed/ { skipped += $4 }
    NF { last = $0 }
    END {
      if (last ~ /^[0-9]+ passed, [0-9]+ failed, [0-9]+ skipped$/) {
        split(last, word, " ")
        passed = word[1]; failed = word[3]; skipped = word[5]
      } else if (!summaries && status == 0) {
        passed = 1
      }
      print passed + 0, failed + 0, skipped + 0
    }' status="$2" "$1"
}

# record_result STEM STATUS SECONDS: writes the result, and prints a line about it.
record_result() {
  local stem=$1 status=$2 passed failed skipped verdict=PASS detail='' place=${1%/*}
  read -r passed failed skipped < <(counts_in_log "$stem.log" "$status")
  case $status in
    0) ((passed + failed + skipped > 0)) || failed=1 ;;
    77) ((skipped > 0)) || skipped=1 ;;
    *) ((failed > 0)) || failed=1 ;;
  esac
  ((passed + failed + skipped == 1)) || detail="$passed passed, $failed failed, $skipped skipped"
  if ((failed > 0)); then
    verdict=FAIL
    ((status != 124)) || detail="timed out"
  elif ((passed == 0)); then
    verdict=SKIP detail=$(tail -n 1 "$stem.log")
  fi
  echo "$passed $failed $skipped" >"$stem.result"
  printf '%s  %-10s %-28s %4d s  %s\n' "$verdict" "${place##*/}" "${stem##*/}" "$3" "$detail"
}
