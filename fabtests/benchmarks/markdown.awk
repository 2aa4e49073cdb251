# SPDX-License-Identifier: BSD-2-Clause
# What table.awk and connectx.awk share: the figures, and a Markdown table that leaves out its empty columns.

function has(provider, name) {
  return (provider, name) in figure
}

function grouped(value,    text) {
  if (value < 100 && value != int(value)) return sprintf("%.1f", value)
  text = sprintf("%.0f", value)
  while (match(text, /[0-9][0-9][0-9][0-9](,|$)/)) text = substr(text, 1, RSTART) "," substr(text, RSTART + 1)
  return text
}

# The members of a JSON object: a figure's value, and those of `parts` that were measured with it.
function json_members(provider, name, parts,    part, count, i, text) {
  text = "\"value\": " figure[provider, name]
  count = split(parts, part, " ")
  for (i = 1; i <= count; i++) {
    if (has(provider, name "." part[i])) text = text ", \"" part[i] "\": " figure[provider, name "." part[i]]
  }
  return text
}

function add(line, column, text) {
  table[line, column] = text
  if (length(text) > width[column]) width[column] = length(text)
  if (line > 0 && text != "") used[column] = 1
}

# Prints the table, and clears it.
function print_table(headings, lines,    heading, columns, column, line, rule) {
  columns = split(headings, heading, "|")
  for (column = 1; column <= columns; column++) add(0, column, heading[column])
  for (line = 0; line <= lines; line++) {
    rule = ""
    for (column = 1; column <= columns; column++) {
      if (!used[column]) continue
      printf "| %" (column == 1 ? "-" : "") width[column] "s ", table[line, column]
      rule = rule sprintf("|%" (width[column] + 1) "s%s", "", column == 1 ? " " : ":")
    }
    print "|"
    gsub(/ /, "-", rule)
    if (line == 0) print rule "|"
  }
  print ""
  delete table
  delete width
  delete used
}

BEGIN { FS = "\t" }
