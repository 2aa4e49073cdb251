# SPDX-License-Identifier: BSD-2-Clause
# Reads "LIBRARY PATTERN VALUE" lines. Prints the tables of shm_bench, writes its plot to the file that `plot`
# names, and fails if a target is missed. Needs markdown.awk.

BEGIN {
  libraries = split("forkverbs shm ucx", library, " ")
  split("forkverbs|libfabric shm|UCX sm", title, "|")
  split("#0072b2 #d55e00 #009e73", colour, " ")
  # The most that forkverbs may take, as a share of shm's time and of UCX's.
  target["latency=8"] = "0.9 0.9"
  target["window=8"] = "0.6 1"
  target["latency=4096"] = target["latency=65536"] = target["latency=1048576"] = "1 1"
}

# Keeps each pattern's samples in order.
{
  if (!seen[$2]++) pattern[++patterns] = $2
  for (i = ++samples[$1, $2]; i > 1 && sample[$1, $2, i - 1] > $3 + 0; i--) sample[$1, $2, i] = sample[$1, $2, i - 1]
  sample[$1, $2, i] = $3 + 0
}

function quantile(name, of, share) {
  return sample[name, of, 1 + int(share * (samples[name, of] - 1) + 0.5)]
}

function number_in(name) {
  return substr(name, index(name, "=") + 1) + 0
}

function bytes(size) {
  return size >= 2 ^ 20 ? size / 2 ^ 20 " MiB" : size >= 1024 ? size / 1024 " KiB" : size " B"
}

function verdict(holds) {
  missed += !holds
  return holds ? "met" : "MISSED"
}

function print_times(    p, l, name, lines, most, of_shm, of_ucx) {
  for (p = 1; p <= patterns; p++) {
    name = pattern[p]
    if (name ~ /ranks/) continue
    add(++lines, 1, bytes(number_in(name)) (name ~ /^window/ ? ", in windows of 64" : ""))
    for (l = 1; l <= libraries; l++) {
      add(lines, 1 + l, grouped(quantile(library[l], name, 0.5)) " (" grouped(quantile(library[l], name, 0.25)) \
        " to " grouped(quantile(library[l], name, 0.75)) ")")
    }
    of_shm = quantile("forkverbs", name, 0.5) / quantile("shm", name, 0.5)
    of_ucx = quantile("forkverbs", name, 0.5) / quantile("ucx", name, 0.5)
    add(lines, 5, sprintf("%.2f, %.2f", of_shm, of_ucx))
    if (!(name in target)) continue
    split(target[name], most, " ")
    add(lines, 6, most[1] ", " most[2] ": " verdict(of_shm <= most[1] && of_ucx <= most[2]))
  }
  print_table("Nanoseconds: median (quartiles)|" title[1] "|" title[2] "|" title[3] "|Of shm's, of UCX's|Target", lines)
}

function print_ranks(    p, name, lines, kib) {
  for (p = 1; p <= patterns; p++) {
    name = pattern[p]
    if (name !~ /^memory/) continue
    kib = quantile("forkverbs", name, 0.5)
    add(++lines, 1, number_in(name))
    add(lines, 2, grouped(kib))
    add(lines, 3, grouped(quantile("forkverbs", "poll:ranks=" number_in(name), 0.5)))
    add(lines, 4, "8,192: " verdict(kib <= 8192))
  }
  print_table("Ranks|KiB for each, at most|Empty poll, ns|Target, KiB", lines)
}

# Both axes are logarithmic.
function x_of(size) {
  return 70 + 28 * log(size / 8) / log(2)
}

function y_of(nanoseconds) {
  return 330 - 52 * log(nanoseconds / 10) / log(10)
}

function label(x, y, anchor, text, fill) {
  printf "<text x='%.0f' y='%.0f' text-anchor='%s' fill='%s'>%s</text>\n", x, y, anchor, fill, text >plot
}

function draw(    p, l, size, unit, points) {
  print "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 640 380' font-family='sans-serif' font-size='12'>" >plot
  print "<rect width='640' height='380' fill='white'/>" >plot
  for (p = split("10 ns|100 ns|1 \302\265s|10 \302\265s|100 \302\265s|1 ms|10 ms", unit, "|"); p > 0; p--) {
    printf "<path d='M70 %.0fH602' stroke='#ddd'/>\n", y_of(10 ^ p) >plot
    label(62, y_of(10 ^ p) + 4, "end", unit[p], "#333")
  }
  label(336, 370, "middle", "Half a round trip, by size of message", "#333")
  for (l = libraries; l > 0; l--) {
    points = ""
    for (p = 1; p <= patterns; p++) {
      if (pattern[p] !~ /^latency/) continue
      size = number_in(pattern[p])
      points = points sprintf(" %.0f,%.1f", x_of(size), y_of(quantile(library[l], pattern[p], 0.5)))
      if (l == 1) label(x_of(size), 348, "middle", bytes(size), "#333")
    }
    printf "<polyline points='%s' fill='none' stroke='%s' stroke-width='2'/>\n", points, colour[l] >plot
    label(80, 22 + 16 * l, "start", title[l], colour[l])
  }
  print "</svg>" >plot
}

END {
  print_times()
  print_ranks()
  draw()
  exit missed != 0
}
