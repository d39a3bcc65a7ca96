# What .ci/run and .ci/full share. They source it from the repository's root.
scratch=$(mktemp -d)
touch "$scratch/times"
background_job=""

# stage NAME COMMAND...: runs the command, and notes how long it took, even if it fails.
stage() (
    name=$1
    start=$SECONDS
    shift
    trap 'printf "%5d s  %s\n" $((SECONDS - start)) "$name" >> "$scratch/times"' EXIT
    printf '\n== %s\n' "$name"
    "$@"
)

# Runs a stage beside the next ones, since pip, mypy and a compiler each use only one core.
start_in_background() {
    set -m # It gets a process group of its own, which `finish` can stop whole.
    stage "$@" < /dev/null > "$scratch/background.log" 2>&1 &
    background_job=$!
    set +m
}

# Waits for that stage, shows its output, and fails if it failed.
join_background() {
    local status=0
    wait "$background_job" || status=$?
    background_job=""
    cat "$scratch/background.log"
    return $status
}

finish() {
    if [ -n "$background_job" ]; then
        kill -- "-$background_job" 2> /dev/null || true
        join_background || true
    fi
    printf '\n%s\n%5d s  In all\n' "$(cat "$scratch/times")" "$SECONDS"
    rm -rf "$scratch"
}
trap finish EXIT

newer_python() {
    local candidate
    for candidate in ${NEWER_PYTHON:-} python3.14 python3.13 python3.12 python3 \
        $(printf '%s\n' "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python | sort -rV); do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "No Python 3.12 or later was found. Set NEWER_PYTHON." >&2
    return 1
}

# Makes the environment $scratch/new on the newest Python, and the wheel in $scratch. Beside them go
# copies of the tests, so that what runs in $scratch cannot import the checkout.
prepare_newest_python() {
    local python
    python=$(newer_python)
    "$python" -m venv "$scratch/new"
    "$scratch/new/bin/pip" wheel -q --no-deps -w "$scratch" .
    cp -r README.md constraints.txt pyproject.toml benchmarks examples tests "$scratch"
}

# test_gpu_compiler MARKERS: installs XLA's GPU compiler in that environment, and runs its tests.
test_gpu_compiler() {
    cd "$scratch"
    new/bin/pip install -q -c constraints.txt "$(echo ./*.whl)[gpu-compiler]"
    JAX_PLATFORMS=cpu JAX_EMA_TEST_WITHOUT_TORCH=1 new/bin/pytest -m "$1" tests/core/accelerators
}
