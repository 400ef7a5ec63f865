# shellcheck shell=dash disable=SC2034
# Shared by the card's scripts. The shell prefers busybox's own programs, so their namesakes go by their full paths.
export PATH=/usr/bin:/usr/sbin:/bin:/sbin
RUN=/run/card       # until the next boot
KEPT=/var/lib/card  # on the data partition

# Tells whoever watches the screen or the serial port, or reads `dmesg`.
say() {
    printf '<4>coracle: %.900s\n' "$(printf %s "$*" | tr '\000-\037\177' ' ')" >/dev/kmsg
}

# Prints a setting that `settings.awk` has accepted, or nothing.
setting() {
    cat "$RUN/settings/$1" 2>/dev/null
}

# Succeeds for the first caller alone.
claim() {
    mkdir "$RUN/claims/$1" 2>/dev/null
}

# Replaces the file $1 with the standard input, whole, and only if they differ.
keep() {
    local text
    text=$(cat)
    [ -e "$1" ] && [ "$text" = "$(cat "$1")" ] && return
    printf '%s\n' "$text" >"$1.$$" && sync "$1.$$" && mv "$1.$$" "$1" && sync "${1%/*}"
}

save_clock() {
    date +%s | keep "$KEPT/clock"
}
