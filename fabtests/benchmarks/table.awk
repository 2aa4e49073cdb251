# SPDX-License-Identifier: BSD-2-Clause
# Usage: awk -v format=table|json -f markdown.awk -f table.awk ROWS FIGURES
# Judges the figures against the rows' targets and prints both. Fails if a target is missed or a figure is
# missing. `providers` lists those that were measured.

function cell(provider, name) {
  if (!has(provider, name)) return ""
  if (!has(provider, name ".base")) return grouped(figure[provider, name])
  return grouped(figure[provider, name]) " / " grouped(figure[provider, name ".base"])
}

function calls(provider, name) {
  if (!has(provider, name ".posts") || has(provider, name ".base")) return ""
  return sprintf("%.2f, %.2f", figure[provider, name ".posts"], figure[provider, name ".polls"])
}

# Sets `ratio` and `verdict`.
function judge(name,    word, value, provider) {
  split(target[name], word, " ")
  ratio = verdict = ""
  for (provider in measured) {
    if ((provider, name) in expected && !has(provider, name)) verdict = "FAILED"
  }
  if (verdict != "" || !has("forkverbs", name)) return
  value = figure["forkverbs", name]
  if (word[3] == "base") {
    if (!has("forkverbs", name ".base")) return verdict = "FAILED"
    ratio = value / figure["forkverbs", name ".base"]
  } else if (has("stock", name) && figure["stock", name] > 0) {
    ratio = value / figure["stock", name]
  }
  if (word[1] == "-" || (word[3] != "" && ratio == "")) return
  if (word[3] != "") value = ratio
  verdict = (word[1] == "<" ? value < word[2] + 0 : value <= word[2] + 0) ? "holds" : "MISSED"
}

function add_row(line, name,    i) {
  add(line, 1, title[name])
  for (i = 1; i <= 4; i++) add(line, 1 + i, cell(provider_name[i], name))
  add(line, 6, ratio == "" ? "" : sprintf("%.2f", ratio))
  add(line, 7, target[name] == "-" ? "" : target[name])
  add(line, 8, verdict)
  add(line, 9, calls("stock", name))
  add(line, 10, calls("forkverbs", name))
}

function print_json(name,    i) {
  printf "{\"row\": \"%s\", \"title\": \"%s\"", name, title[name]
  for (i = 1; i <= 4; i++) {
    if (!has(provider_name[i], name)) continue
    printf ", \"%s\": {%s}", provider_name[i], json_members(provider_name[i], name, "base posts polls")
  }
  if (ratio != "") printf ", \"ratio\": %.3f", ratio
  if (target[name] != "-") printf ", \"target\": \"%s\"", target[name]
  if (verdict != "") printf ", \"verdict\": \"%s\"", tolower(verdict)
  print "}"
}

BEGIN {
  split("raw ucx stock forkverbs", provider_name, " ")
  for (i = split(providers, list, " "); i > 0; i--) measured[list[i]] = 1
}

FILENAME == ARGV[1] {
  row[++rows] = $1
  if ($4 != "-") expected["raw", $1] = 1
  if ($5 != "-") expected["stock", $1] = 1
  if ($6 != "-") expected["forkverbs", $1] = 1
  if ($1 ~ /^tagged(-window)?$/) expected["ucx", $1] = 1
  target[$1] = $7
  title[$1] = $8
  next
}

{ figure[$1, $2] = $3 + 0 }

END {
  for (line = 1; line <= rows; line++) {
    judge(row[line])
    if (verdict == "FAILED" || verdict == "MISSED") status = 1
    if (format == "json") print_json(row[line]); else add_row(line, row[line])
  }
  if (format != "json") {
    print_table("Measure|Raw verbs|UCX|Stock|forkverbs|Ratio|Target|Verdict|Stock's posts, polls|Ours", rows)
  }
  exit status
}
