# SPDX-License-Identifier: BSD-2-Clause
# Usage: awk -v format=table|json -f markdown.awk -f connectx.awk ROWS PLAN LIMITS FIGURES
# Judges each ConnectX row by its worst shape, and prints it. Fails if a target is missed, a limit is passed,
# or a figure of the plan is missing.

# The verdict only gets worse.
function give(news) {
  if (severity[news] > severity[verdict]) verdict = news
  if (severity[news] >= severity["MISSED"]) status = 1
}

function key(line, shape) {
  return pattern[line] "@" shape
}

function without_copies(provider, name) {
  return figure[provider, name] - figure[provider, name ".copies"]
}

# Empty if there is nothing to compare with.
function ratio_to(rival, provider, line, shape,    name, other, larger, least) {
  name = key(line, shape)
  if (rival == "larger") {
    least = without_copies(provider, name)
    for (other = line + 1; other <= rows; other++) {
      if (kind[other] != "large" || !has(provider, larger = key(other, shape))) continue
      if (without_copies(provider, larger) < least) least = without_copies(provider, larger)
    }
    return without_copies(provider, name) / least
  }
  if (sub(/^cx-/, "", rival)) {
    return has(provider, other = rival "@" shape) ? figure[provider, name] / figure[provider, other] : ""
  }
  other = rival == "UCX" ? key(line, "one-cq") : name
  rival = tolower(rival)
  return has(rival, other) ? figure[provider, name] / figure[rival, other] : ""
}

# Describes the worst shape for each of the targets.
function judge(provider, line, targets,    target, count, i, word, j, ratio, worst, culprit, text) {
  count = targets == "-" || !(provider in measured) ? 0 : split(targets, target, ", ")
  for (i = 1; i <= count; i++) {
    split(target[i], word, " ")
    worst = 0
    for (j = 1; j <= shapes; j++) {
      ratio = has(provider, key(line, shape[j])) ? ratio_to(word[2], provider, line, shape[j]) : ""
      if (ratio == "" || ratio <= worst) continue
      worst = ratio
      culprit = shape[j]
    }
    give(worst == 0 ? "unjudged" : worst <= word[1] + 0 ? "holds" : "MISSED")
    if (worst == 0) continue
    text = text sprintf("; %.2f %s %s (%s)", worst, worst <= word[1] + 0 ? "<=" : ">", target[i], culprit)
  }
  return substr(text, 3)
}

# Runs of the same code differ by one periodic event in 128 messages, and by up to 6% in cache lines, as the
# heap shifts.
function allowance(count, most) {
  return count == "lines" ? most * 1.08 : most + 0.01
}

# "FIGURE / LIMIT" for the first figure that is over its limit, or else for the highest.
function judge_limit(line, count,    i, j, name, value, highest, text) {
  for (i = 3; i <= 4; i++) {
    for (j = 1; j <= shapes; j++) {
      name = key(line, shape[j]) "." count
      if (!has(provider_name[i], name) || !(name in limit)) continue
      value = figure[provider_name[i], name]
      if (value > allowance(count, limit[name])) {
        give("MISSED")
        return sprintf("%.2f / %.2f (%s, %s)", value, limit[name], provider_name[i], shape[j])
      }
      give("holds")
      if (text != "" && value <= highest) continue
      highest = value
      text = sprintf("%.2f / %.2f", value, limit[name])
    }
  }
  return text
}

function range(provider, line,    j, name, low, high) {
  for (j = 1; j <= shapes; j++) {
    name = key(line, shape[j])
    if ((provider, name) in planned && !has(provider, name)) give("FAILED")
    if (!has(provider, name)) continue
    if (low == "" || figure[provider, name] < low) low = figure[provider, name]
    if (figure[provider, name] > high) high = figure[provider, name]
  }
  if (low == "") return ""
  return grouped(low) (grouped(low) == grouped(high) ? "" : "-" grouped(high))
}

function json_shapes(provider, line,    j, name, text) {
  for (j = 1; j <= shapes; j++) {
    name = key(line, shape[j])
    if (has(provider, name)) text = text ", \"" shape[j] "\": {" json_members(provider, name, "copies " counts) "}"
  }
  return text == "" ? "" : ", \"" provider "\": {" substr(text, 3) "}"
}

function print_json(line,    i) {
  for (i = 1; i <= 4; i++) judge_limit(line, count_name[i])
  printf "{\"row\": \"cx-%s\", \"title\": \"%s\"", pattern[line], title[line]
  for (i = 1; i <= 4; i++) printf "%s", json_shapes(provider_name[i], line)
  printf ", \"worst\": {\"forkverbs\": \"%s\", \"direct\": \"%s\"}", table[line, 6], table[line, 7]
  printf ", \"verdict\": \"%s\"}\n", tolower(verdict)
}

function print_counts(    line, lines, i, text) {
  for (line = 1; line <= rows; line++) {
    verdict = ""
    for (i = 1; i <= 4; i++) add(lines + 1, 1 + i, judge_limit(line, count_name[i]))
    if (verdict == "") continue
    add(++lines, 1, title[line])
    add(lines, 6, verdict)
  }
  if (lines > 0) print_table("Measured / limit|Doorbells|Signalled entries|Locked instructions|Cache lines|Verdict", lines)
}

BEGIN {
  split("ucx stock forkverbs direct", provider_name, " ")
  split(counts = "doorbells signalled locked lines", count_name, " ")
  for (i = split("holds unjudged MISSED FAILED", word, " "); i > 0; i--) severity[word[i]] = i
}

FILENAME == ARGV[1] {
  pattern[++rows] = substr($1, length("cx-") + 1)
  kind[rows] = $3
  portable[rows] = $4
  direct[rows] = $5
  title[rows] = $6
}

FILENAME == ARGV[2] {
  planned[$1, $4 "@" $3] = measured[$1] = 1
  if (!seen[$3]++) shape[++shapes] = $3
}

FILENAME == ARGV[3] && !/^#/ {
  split($0, word, " ")
  for (i = 1; i <= 4; i++) limit[word[1] "." count_name[i]] = word[1 + i] + 0
}

FILENAME == ARGV[4] { figure[$1, $2] = $3 + 0 }

END {
  for (line = 1; line <= rows; line++) {
    verdict = ""
    add(line, 1, title[line])
    for (i = 1; i <= 4; i++) add(line, 1 + i, range(provider_name[i], line))
    add(line, 6, judge("forkverbs", line, portable[line]))
    add(line, 7, judge("direct", line, direct[line]))
    add(line, 8, verdict)
    if (format == "json") print_json(line)
  }
  if (format == "json") exit status
  print_table("Measure|UCX|Stock|Portable|Direct|Portable, worst shape|Direct, worst shape|Verdict", rows)
  print_counts()
  exit status
}
