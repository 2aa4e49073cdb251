# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# Paths and messages that the project's scripts share.

FORKVERBS_SOURCE=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
FORKVERBS_BUILD=$(realpath -m "${FORKVERBS_BUILD:-$FORKVERBS_SOURCE/build}")
FORKVERBS_CACHE=$(realpath -m "${FORKVERBS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/forkverbs}")
export FORKVERBS_SOURCE FORKVERBS_BUILD FORKVERBS_CACHE

# The tests also load the plugin into these, from $FORKVERBS_CACHE/libfabric-VERSION.
# shellcheck disable=SC2034
LATER_LIBFABRICS=(2.1 2.6)
# RHEL 8's. A compiler and libraries for it are in $FORKVERBS_CACHE/glibc-VERSION.
# shellcheck disable=SC2034
OLDEST_GLIBC=2.28

# An ordinary Debian user's PATH lacks depmod and modprobe.
PATH=$PATH:/usr/sbin:/sbin

note() {
  echo "${0##*/}: $*" >&2
}

die() {
  note "$@"
  exit "${DIE_STATUS:-1}"
}

# Prints the comment that follows the calling script's licence line.
usage() {
  sed -n '3,/^[^#]/s/^# \?//p' "$0"
}

usage_error() {
  note "$@"
  usage >&2
  exit 2
}

have() {
  command -v "$1" >/dev/null
}

# need_programs INSTALL_FLAG PROGRAM...
need_programs() {
  local program
  for program in "${@:2}"; do
    have "$program" || die "$program is missing: run scripts/install-deps $1"
  done
}

# conda_forge_install PREFIX PACKAGE...
conda_forge_install() {
  have micromamba || die "micromamba is missing, and is needed to install ${*:2} from conda-forge"
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}
