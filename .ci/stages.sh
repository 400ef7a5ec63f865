# shellcheck shell=bash
# The stages of .ci/run and .ci/full. Each `stage_NAME` function installs what it needs, and stops at its first error.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

readonly RELEASED=477dd02 # the last commit whose keeper cannot change in place
readonly ACTIONLINT=1.7.12
readonly PYTHON_TOOLS=(ruff==0.17.8 mypy==2.5.0 types-PyYAML==6.0.12.20261223)
default_stages=(format scripts release build clippy test peer conformance standalone service guests power)
lab_flags=() case_flags=()

export CORACLE_CACHE=${CORACLE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/coracle}
export CORACLE_BUILDER=${CORACLE_BUILDER:-zig}
export LAB=ci-$$ PATH=$PATH:/usr/sbin:/sbin PYTHONDONTWRITEBYTECODE=1 CARGO_INCREMENTAL=0

stage_format() {
    cargo fmt --check
    rustfmt --check --edition 2024 fuzz/src/main.rs
}

stage_scripts() {
    need_debs shellcheck
    need_python_tools
    local shell python tools
    mapfile -t shell < <(scripts '*.sh' '(ba)?sh')
    mapfile -t python < <(scripts '*.py' python3)
    shellcheck "${shell[@]}"
    ruff check "${python[@]}"
    ruff format --check "${python[@]}"
    # A folder at a time, since several have a program called `run`. Test cases are left out.
    for folder in $(dirname "${python[@]}" | sort -u); do
        mapfile -t tools < <(printf '%s\n' "${python[@]}" | grep -E "^$folder/[^/]+$" | grep -v '/test_')
        ((${#tools[@]} == 0)) || mypy "${tools[@]}"
    done
}

stage_release() {
    local prefix=$CORACLE_CACHE/actionlint-$ACTIONLINT
    need_debs shellcheck
    [[ -x $prefix/bin/actionlint ]] || micromamba create --yes --quiet -p "$prefix" -c conda-forge "actionlint=$ACTIONLINT"
    "$prefix/bin/actionlint" .github/workflows/*.yml
    tests/builders
}

stage_clippy() {
    cargo clippy --locked --all-targets -- -D warnings
}

stage_test() {
    cargo test --locked --no-fail-fast
}

stage_build() {
    # What the next two stages need fills the cores that these builds leave idle. Those stages report its faults.
    { cargo test --locked --no-run && stage_clippy; } &>/dev/null &
    CARGO_BUILD_JOBS=$(($(nproc) + 1)) need_binaries x86_64 aarch64 armv6
    wait $! || true
}

stage_arm32() {
    need_venv
    cross/build --check armv6
}

stage_peer() {
    need_binaries x86_64
    tests/lab/lab install
    tests/peer/run --jobs 3 dist/coracle-x86_64
}

stage_peer-long() {
    need_binaries x86_64
    tests/lab/lab install
    tests/peer/run --long dist/coracle-x86_64
}

stage_conformance() {
    need_binaries x86_64
    conformance coracle dist/coracle-x86_64
}

stage_standalone() {
    need_binaries x86_64
    lab_flags=(--registry-only) case_flags=(--without cluster)
    conformance coracle dist/coracle-x86_64
}

stage_daemonset-sync() {
    need_binaries x86_64
    benches/daemonset dist/coracle-x86_64
}

stage_service() {
    need_binaries x86_64
    need_debs systemd procps iproute2 busybox-static
    apt-get -qq -o DPkg::Lock::Timeout=600 update # OpenRC is downloaded
    tests/service/run systemd dist/coracle-x86_64
    tests/service/run openrc dist/coracle-x86_64
    tests/service/run card dist/coracle-x86_64
}

stage_idle() {
    need_binaries x86_64
    benches/idle dist/coracle-x86_64
}

stage_budgets() {
    need_debs e2fsprogs
    need_binaries x86_64
    tests/lab/lab install
    benches/budgets dist/coracle-x86_64
}

stage_churn() {
    need_binaries x86_64
    tests/lab/lab install
    CHURN_PODS=500 tests/peer/run dist/coracle-x86_64 lan/starts_and_stops
}

stage_upgrade() {
    mkdir "$scratch/released"
    git archive "$RELEASED" | tar -xC "$scratch/released"
    (cd "$scratch/released" && cargo build --locked --target-dir target)
    CORACLE_RELEASED=$scratch/released/target/debug/coracle cargo test --locked --test node upgrades:: -- --ignored
}

stage_kills() {
    KILLS=500 cargo test --locked --test node kills:: -- --nocapture
}

stage_soak() {
    need_binaries x86_64
    tests/lab/lab install
    tests/peer/soak dist/coracle-x86_64
}

stage_fuzz() {
    need_debs g++
    fuzz/run 60
}

stage_bad-input() {
    need_binaries x86_64
    CAPPED_BINARY=$PWD/dist/coracle-x86_64 \
        cargo test --locked --test node -- --include-ignored --nocapture --test-threads 1 oversized:: bombs::
}

stage_kubelet() {
    conformance kubelet
}

stage_qemu() {
    need_guest aarch64
    tests/qemu/run aarch64
}

stage_qemu32() {
    need_guest armv6
    tests/qemu/run armv6
}

# A guest keeps one core busy.
stage_guests() {
    local status=0
    need_binaries aarch64 armv6
    need_emulators
    LAB=$LAB-b tests/qemu/run armv6 &>"$scratch/armv6.log" &
    tests/qemu/run aarch64 || status=1
    wait $! || status=1
    cat "$scratch/armv6.log"
    return "$status"
}

stage_power() {
    power_cuts --cuts 3
}

stage_power-long() {
    power_cuts --cuts 100
    power_cuts --cuts 20 --without fsync
    power_cuts --cuts 20 --without syncfs
}

stage_armv7() {
    need_guest armv7
    tests/qemu/run armv7
}

stage_unit-aarch64() {
    unit_tests aarch64
}

stage_unit-armv7() {
    unit_tests armv7
}

stage_unit-armv6() {
    unit_tests armv6
}

stage_card-pi() {
    need_guest aarch64
    card pi
}

stage_card-pc() {
    need_guest x86_64
    need_debs qemu-system-x86 ovmf grub-common
    card pc
}

stage_guest-conformance() {
    need_guest aarch64
    tests/qemu/join aarch64
}

stage_install() {
    export CARGO_TARGET_DIR=$scratch/install
    tests/install git
    tests/install package
}

power_cuts() {
    need_guest x86_64
    need_debs qemu-system-x86
    tests/qemu/power-cuts "$@"
}

unit_tests() {
    need_venv
    need_emulators
    cross/build --tests "$1"
    tests/qemu/unit "$1"
}

card() {
    need_debs squashfs-tools dosfstools mtools
    cross/image "$1"
    tests/qemu/boot-card "$1"
}

# The arguments are those of `lab node`.
conformance() {
    tests/lab/lab install
    python3 -c 'import yaml' 2>/dev/null || local PATH=/usr/bin:$PATH # the lab installs PyYAML for Debian's Python
    tests/lab/lab up "${lab_flags[@]}"
    tests/lab/lab node "$@"
    tests/lab/lab exec tests/conformance/push-images
    if ! tests/lab/lab exec tests/conformance/run --node "$1" --jobs 8 "${case_flags[@]}"; then
        tail -n 100 "${LAB_HOME:-/var/tmp/coracle-lab}/$LAB/nodes/$1/agent.log"
        return 1
    fi
}

# Lists the files that fit the glob $1, or whose first line names the interpreter $2.
scripts() {
    local file
    git ls-files --cached --others --exclude-standard | while read -r file; do
        # shellcheck disable=SC2053 # $1 is meant as a glob
        if [[ -f $file ]] && { [[ $file == $1 ]] || head -n 1 "$file" | grep -aqE "^#!.*\b$2$"; }; then
            echo "$file"
        fi
    done
}

need_debs() {
    local name missing=()
    for name; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
    "${apt[@]}" update
    "${apt[@]}" install --no-install-recommends "${missing[@]}" >/dev/null
}

need_venv() {
    python3 -c 'import ensurepip' 2>/dev/null || need_debs python3-venv
}

need_python_tools() {
    local venv=$CORACLE_CACHE/python-tools
    need_venv
    [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check "${PYTHON_TOOLS[@]}"
    PATH=$venv/bin:$PATH
}

# Builds each binary once in a run, and checks that it is static and small.
need_binaries() {
    local name missing=()
    for name; do
        [[ -e $scratch/built-$name ]] || missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    need_venv
    need_debs binutils
    cross/build "${missing[@]}"
    for name in "${missing[@]}"; do
        cross/verify "$name"
        touch "$scratch/built-$name"
    done
}

need_emulators() {
    need_debs qemu-system-arm cpio kmod e2fsprogs binutils
    tests/lab/lab install
}

need_guest() {
    need_binaries "$1"
    need_emulators
}

fail() {
    echo "ci: $*" >&2
    exit 1
}

# Ends the stage that is running, with all that it started, and removes its labs.
end_stage() {
    if [[ -n $stage_group ]] && kill -TERM -- "-$stage_group" 2>/dev/null; then
        wait "$stage_group"
    fi
    stage_group=
    LAB=$LAB-b tests/lab/lab down && tests/lab/lab down
}

main() {
    local stage stages=("$@") began verdict summary=() status=0
    if [[ ${1-} == --list ]]; then
        compgen -A function stage_ | sed 's/^stage_//'
        return
    fi
    (($#)) || stages=("${default_stages[@]}")
    for stage in "${stages[@]}"; do
        declare -F "stage_$stage" >/dev/null || fail "no stage is called '$stage'; --list shows them"
    done
    ((EUID == 0)) || fail "the stages install packages and run containers, so they need root"
    command -v python3 >/dev/null || need_debs python3

    scratch=$(mktemp -d) stage_group=
    trap 'end_stage; rm -r "$scratch"' EXIT
    trap 'exit 1' INT TERM HUP
    # A failed stage does not stop the rest: one run should show everything that is wrong.
    for stage in "${stages[@]}"; do
        printf '\n==== %s ====\n' "$stage"
        began=$SECONDS
        set -m # gives the stage a process group of its own
        (set -e; "stage_$stage") </dev/null &
        stage_group=$!
        set +m
        if wait "$stage_group"; then verdict=ok; else verdict=FAILED status=1; fi
        end_stage || verdict=FAILED status=1
        summary+=("$(printf '%-18s %-6s %4d s' "$stage" "$verdict" $((SECONDS - began)))")
    done
    printf '\n==== summary ====\n'
    printf '%s\n' "${summary[@]}"
    return "$status"
}
