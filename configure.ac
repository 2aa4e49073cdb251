dnl SPDX-License-Identifier: BSD-2-Clause
AC_PREREQ([2.69])
AC_INIT([forkverbs], [0.2.0])
AC_CONFIG_SRCDIR([prov/forkverbs/Makefile.include])
AC_CONFIG_AUX_DIR([config])
AC_CONFIG_MACRO_DIRS([m4])
AC_CONFIG_HEADERS([config.h])
AM_INIT_AUTOMAKE([1.16 foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_CXX
AM_PROG_AR
LT_INIT([disable-static])
AC_LANG([C++])

m4_pattern_forbid([^PKG_CHECK_MODULES$], [pkg-config is missing: install it, or run scripts/install-deps])
PKG_PROG_PKG_CONFIG

CXX="$CXX -std=c++20"
AC_MSG_CHECKING([whether $CXX supports C++20])
AC_COMPILE_IFELSE([AC_LANG_PROGRAM([[#include <span>
                                     template <class T> concept small = sizeof(T) < 8;]])],
  [AC_MSG_RESULT([yes])],
  [AC_MSG_RESULT([no])
   AC_MSG_ERROR([a C++20 compiler is missing: install g++ 11 or later, or run scripts/install-deps])])

dnl FORKVERBS_MISSING(what, Debian package, RPM package)
AC_DEFUN([FORKVERBS_MISSING],
  [AC_MSG_ERROR([$1 is missing: install $2 (Debian) or $3 (RPM), or run scripts/install-deps])])

PKG_CHECK_MODULES([FABRIC], [libfabric >= 1.17], [],
  [FORKVERBS_MISSING([libfabric 1.17 or later], [libfabric-dev], [libfabric-devel])])
dnl libfabric's headers do not pass our warnings, which matters when they are not the system's.
FABRIC_CFLAGS=$(echo " $FABRIC_CFLAGS" | sed 's/ -I/ -isystem /g')
PKG_CHECK_MODULES([IBVERBS], [libibverbs], [],
  [FORKVERBS_MISSING([libibverbs], [libibverbs-dev], [rdma-core-devel])])
PKG_CHECK_MODULES([RDMACM], [librdmacm], [],
  [FORKVERBS_MISSING([librdmacm], [librdmacm-dev], [rdma-core-devel])])
PKG_CHECK_MODULES([NL], [libnl-3.0], [],
  [FORKVERBS_MISSING([libnl-3], [libnl-3-dev], [libnl3-devel])])
AC_CHECK_HEADER([boost/intrusive/list.hpp], [],
  [FORKVERBS_MISSING([Boost], [libboost-dev], [boost-devel])])
AC_CHECK_HEADER([tl/expected.hpp], [],
  [FORKVERBS_MISSING([tl::expected], [libexpected-dev], [expected-devel])])

dnl With a C++ runtime of its own, the plugin loads in a process that already has an older libstdc++.
AC_ARG_ENABLE([static-runtime],
  [AS_HELP_STRING([--disable-static-runtime], [link the plugin to the shared libstdc++])])
AC_MSG_CHECKING([whether the plugin can carry its own libstdc++])
saved_LDFLAGS=$LDFLAGS saved_LIBS=$LIBS
LDFLAGS="$LDFLAGS -shared -fPIC" LIBS="-l:libstdc++.a $LIBS"
wants_static_runtime=$enable_static_runtime
AS_IF([test "$enable_static_runtime" != no],
  [AC_LINK_IFELSE([AC_LANG_PROGRAM([[#include <string>]], [[throw std::string(99, 'x');]])],
    [enable_static_runtime=yes], [enable_static_runtime=no])])
LDFLAGS=$saved_LDFLAGS LIBS=$saved_LIBS
AC_MSG_RESULT([$enable_static_runtime])
AS_IF([test "$enable_static_runtime" = no && test "$wants_static_runtime" != no],
  [AC_MSG_WARN([libstdc++.a (libstdc++-static on RPM systems) is missing: the plugin will not load beside an older libstdc++])])
AS_IF([test "$enable_static_runtime" = yes],
  [PLUGIN_RUNTIME_LIBS="-l:libstdc++.a -lm"], [PLUGIN_RUNTIME_LIBS="-lstdc++ -lm"])
AC_SUBST([PLUGIN_RUNTIME_LIBS])

dnl Only tests and benchmarks need these.
PKG_CHECK_MODULES([GTEST], [gtest_main], [have_gtest=yes],
  [have_gtest=no; AC_MSG_WARN([GoogleTest (libgtest-dev) is missing: its tests will not be built])])
AM_CONDITIONAL([HAVE_GTEST], [test "$have_gtest" = yes])
PKG_CHECK_MODULES([BENCHMARK], [benchmark], [have_benchmark=yes],
  [have_benchmark=no; AC_MSG_WARN([Google Benchmark (libbenchmark-dev) is missing: its benchmarks will not be built])])
AM_CONDITIONAL([HAVE_BENCHMARK], [test "$have_benchmark" = yes])
PKG_CHECK_MODULES([MPI], [ompi-c], [have_mpi=yes],
  [have_mpi=no; AC_MSG_WARN([Open MPI (libopenmpi-dev) is missing: its tests will not be built])])
AM_CONDITIONAL([HAVE_MPI], [test "$have_mpi" = yes])

AC_ARG_ENABLE([debug], [AS_HELP_STRING([--enable-debug], [assert protocol states and the order of locks])])
AS_IF([test "$enable_debug" = yes], [CPPFLAGS="$CPPFLAGS -DFORKVERBS_DEBUG"])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat compiler warnings as errors])])
WARNINGS="-Wall -Wextra -Wshadow -Wformat=2 -Wno-missing-field-initializers"
AS_IF([test "$enable_werror" = yes], [WARNINGS="$WARNINGS -Werror"])
AC_SUBST([WARNINGS])

AC_CONFIG_FILES([Makefile forkverbs.pc])
AC_OUTPUT
