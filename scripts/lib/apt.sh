# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# Downloads Debian's packages from apt's own mirror into the cache. Nothing is installed.

# shellcheck source=scripts/lib/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"

mirror_of() {
  # shellcheck disable=SC2016 # apt expands these.
  apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
    awk -v suite="$1" '$1 == suite && !seen++ { print $2 }' | grep . ||
    die "apt has no source for Debian's suite $1"
}

# use_private_apt ARCHITECTURE: reads source lines, and keeps their package lists in the current folder. That leaves
# the system's apt state alone, and needs no root.
use_private_apt() {
  apt_options=(-qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$PWD/lists" -o "Dir::State::status=$PWD/status" -o "Dir::Cache=$PWD/apt"
    -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o Acquire::Languages=none
    -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=true)
  mkdir -p lists/partial apt/archives/partial
  : >status
  cat >sources.list
  private_apt get update
}

# private_apt get|cache ARGUMENT...
private_apt() {
  "apt-$1" "${apt_options[@]}" "${@:2}"
}

# unpack FOLDER PACKAGE_FILE...
unpack() {
  local file
  for file in "${@:2}"; do dpkg-deb -x "$file" "$1"; done
}

# cached NAME COMMAND...: prints the path of the cache's folder NAME. If it is not there, the command runs in an
# empty folder first, and must fill the folder "result" in it.
cached() {
  local folder=$FORKVERBS_CACHE/$1 lock
  mkdir -p "$FORKVERBS_CACHE"
  exec {lock}>"$folder.lock"
  flock "$lock"
  if [[ ! -d $folder ]]; then
    work=$(mktemp -d "$folder.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work" || exit
    mkdir -m 755 result
    "${@:2}" >&2
    mv result "$folder"
  fi
  echo "$folder"
}
