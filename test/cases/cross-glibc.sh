#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# full-runs-on: host
# time-limit: 1800
# full-time-limit: 1800
# The project builds against RHEL 8's C library and kernel headers, glibc 2.28 and Linux 4.18.
# shellcheck source=test/cases/lib/cross.sh
. "$(dirname "$0")/lib/cross.sh"

readonly prefix=$FORKVERBS_CACHE/glibc-$OLDEST_GLIBC
readonly compilers=$prefix/bin/x86_64-conda-linux-gnu
[[ -x $compilers-g++ ]] || missing "conda-forge's compiler for glibc $OLDEST_GLIBC" --cross

# The host's newer headers or libraries would let the build pass too, and this tells.
needs_no_later_glibc() {
  local latest
  latest=$(objdump -T "$FORKVERBS_BUILD/prov/forkverbs/.libs/libforkverbs-fi.so" |
    grep -o 'GLIBC_[0-9.]*' | cut -d _ -f 2 | sort -V | tail -n 1)
  printf '%s\n' "$latest" "$OLDEST_GLIBC" | sort -VC || fail "the plugin needs glibc $latest"
}

# conda-forge's libfabric comes without headers. The host's are copied, so that no other header of its is seen.
mkdir -p "$FORKVERBS_BUILD/libfabric/rdma"
cp -pr "$(pkg-config --variable includedir libfabric)"/rdma/{fabric.h,fi_*.h,providers} "$FORKVERBS_BUILD/libfabric/rdma"

export PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig PKG_CONFIG_PATH=''
step "the build" build_with CC="$compilers-gcc" CXX="$compilers-g++" CPPFLAGS="-isystem $prefix/include" \
  LDFLAGS="-L$prefix/lib -Wl,-rpath,$prefix/lib" FABRIC_CFLAGS="-I$FORKVERBS_BUILD/libfabric" \
  FABRIC_LIBS=-l:libfabric.so.1
((steps_failed == 0)) || finish
step "the plugin's symbol versions" needs_no_later_glibc
step "unit tests" "$FORKVERBS_BUILD/$unit_tests" --gtest_brief=1
finish
