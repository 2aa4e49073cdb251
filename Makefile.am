# SPDX-License-Identifier: BSD-2-Clause
ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -I$(srcdir)/include -I$(srcdir)/prov/forkverbs -I$(srcdir) \
	$(FABRIC_CFLAGS) $(IBVERBS_CFLAGS) $(RDMACM_CFLAGS) $(NL_CFLAGS)
AM_CFLAGS = $(WARNINGS) -pthread
AM_CXXFLAGS = $(WARNINGS) -pthread -fvisibility=hidden -fvisibility-inlines-hidden

# Each folder adds its own files to these.
bin_PROGRAMS =
noinst_PROGRAMS =
noinst_LTLIBRARIES =
check_PROGRAMS =
check_LTLIBRARIES =
TESTS =
CLEANFILES =
EXTRA_DIST = COPYING
# What scripts/lint needs, beyond AM_CPPFLAGS, to parse every file.
LINT_CPPFLAGS =

include prov/forkverbs/Makefile.include
include test/unit/Makefile.include
include test/device/Makefile.include
include test/mlx5/Makefile.include
include test/mpi/Makefile.include
include test/guest/Makefile.include
include test/faults/Makefile.include
include fabtests/common/Makefile.include
include fabtests/demo/Makefile.include
include fabtests/fork/Makefile.include
include fabtests/benchmarks/Makefile.include
include tools/Makefile.include
include docs/Makefile.include
