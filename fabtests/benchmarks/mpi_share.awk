# SPDX-License-Identifier: BSD-2-Clause
# Usage: awk -v figure=NAME -v messages=COUNT -f mpi_share.awk PROFILE...
# Prints the instructions, for each message, of the calls that an MPI made to libfabric or to our plugin, with
# all that those called in turn. The profiles are callgrind's, with --compress-strings=no.

/^ob=/ { in_mpi = /\/(libmpi|libopen-pal|mca_)[^\/]*$/ }

# This names the callee's object for the next call only.
/^cob=/ { calls_provider = /\/lib(fabric|forkverbs-fi)\.so[^\/]*$/ }

/^calls=/ {
  getline
  if (in_mpi && calls_provider) total += $NF
  calls_provider = 0
}

END { if (total > 0) printf "mpi\t%s\t%.3f\n", figure, total / messages }
