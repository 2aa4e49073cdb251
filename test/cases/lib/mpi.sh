# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# Runs MPI jobs whose only transport is one libfabric provider.

# shellcheck source=test/cases/lib/case.sh
. "$(dirname "${BASH_SOURCE[0]}")/case.sh"

readonly ranks=4
# What the libraries print when asked to name their provider.
readonly chatter='([bm]tl_ofi_component|common_ofi)\.c:|^(MPID?I?R?[_:/]|sizeof|====|provider: |[a-z_]+: -?[0-9]+$)'

# checked_job PATTERN LAUNCHER...: passes if the job does, and its output matches PATTERN.
checked_job() {
  local log
  log=$(mktemp)
  "${@:2}" 2>&1 | tee "$log" | sed -u -E "/$chatter/d" || fail "the job failed"
  grep -q "^all $ranks ranks passed" "$log" || fail "the job did not reach its end"
  grep -q -- "$1" "$log" || fail "the job did not report the intended provider ($1)"
}

# open_mpi PROVIDER [MPIRUN_OPTION...] PROGRAM...
open_mpi() {
  need mpirun.openmpi
  # Naming the components spares each process the loading of all the others.
  FI_PROVIDER=$1 checked_job "mtl:ofi:prov: $1\$" \
    mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n "$ranks" \
    -x FI_PROVIDER -x FI_PROVIDER_PATH --mca opal_common_ofi_verbose 1 --mca mpi_yield_when_idle 1 \
    --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include "$1" --mca btl self --mca osc pt2pt \
    --mca coll basic,libnbc,self,tuned --mca op ^avx --mca io ompio "${@:2}"
}

# forking_ranks PROVIDER [MPIRUN_OPTION...] [-- PROGRAM_OPTION...]
forking_ranks() {
  local program=$FORKVERBS_BUILD/test/mpi/forking_ranks launch=()
  need "$program"
  while (($# > 0)) && [[ $1 != -- ]]; do launch+=("$1") && shift; done
  # shellcheck disable=SC2046 # It may be no word at all.
  open_mpi "${launch[@]}" "$program" "${@:2}" $(sized '' --every-size)
}
