# Writes each good line of settings.txt to a file in `folder`, and prints a complaint for each bad one.
# A complaint never quotes its line, which may hold a password.

function trim(text) {
    gsub(/^[ \t]+|[ \t]+$/, "", text)
    return text
}

# Returns what is wrong with `value`, which it may put in its usual form.
function fault(key) {
    if (key == "hostname") {
        value = tolower(value)
        if (length(value) > 63 || value !~ /^[a-z0-9]([a-z0-9-]*[a-z0-9])?$/)
            return "hostname takes up to 63 letters, digits and inner dashes"
    } else if (key == "wifi_name") {
        if (length(value) > 32) return "wifi_name takes up to 32 bytes"
    } else if (key == "wifi_password") {
        if (length(value) < 8 || length(value) > 64 || (length(value) == 64 && value ~ /[^0-9a-fA-F]/))
            return "wifi_password takes 8 to 63 characters, or 64 hexadecimal digits"
    } else if (key == "wifi_country") {
        value = toupper(value)
        if (value !~ /^[A-Z][A-Z]$/) return "wifi_country takes two letters, such as GB"
    } else if (key == "time_servers") {
        gsub(/[,\t]/, " ", value)
        if (value ~ /[^A-Za-z0-9.: -]|(^| )-/) return "time_servers takes host names or addresses"
    } else if (key == "api" || key == "console") {
        value = tolower(value)
        if (value ~ /^(on|yes|true|1)$/) value = "on"
        else if (value !~ /^(off|no|false|0)$/) return key " takes on or off"
    } else if (key == "run_flag") {
        if (value ~ /^--[a-z-]+[ \t]/) sub(/[ \t]+/, "=", value)
        if (value !~ /^--[a-z][a-z-]*(=|$)/) return "run_flag takes one flag, such as --max-pods=20"
        if (value ~ /^--(once|help|state-dir|root-dir)(=|$)/) return "a card cannot use that flag"
    } else {
        return "there is no setting of that name"
    }
    return ""
}

{
    sub("^(\357\273\277|\377\376|\376\377)", "") # byte-order marks
    line = trim($0)
    if (line == "" || line ~ /^#/) next
    at = index(line, "=")
    key = tolower(trim(substr(line, 1, at - 1)))
    value = trim(substr(line, at + 1))
    if (value ~ /^".*"$/ || value ~ /^'.*'$/) value = substr(value, 2, length(value) - 2)
    if (at && value == "") next
    complaint = at ? fault(key) : "expected NAME=VALUE"
    if (complaint != "") complaints[++count] = "line " NR " is ignored: " complaint
    if (complaint != "" && key == "wifi_password") key = "wifi_refused"
    else if (complaint != "") next
    accepted[key] = (key == "run_flag" ? accepted[key] : "") value "\n"
}

END {
    for (key in accepted) {
        printf "%s", accepted[key] >(folder "/" key)
        close(folder "/" key)
    }
    for (n = 1; n <= count; n++) print complaints[n]
}
