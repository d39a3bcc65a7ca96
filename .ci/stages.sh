# What .ci/run and .ci/full share. They source it from the repository's root.
scratch=$(mktemp -d)
stage_name=""
stage_start=0
stage_times=""

# Ends the stage that is running, and starts the one that is named.
stage() {
    end_stage
    stage_name=$1
    stage_start=$SECONDS
    printf '\n== %s\n' "$stage_name"
}

end_stage() {
    if [ -n "$stage_name" ]; then
        stage_times+=$(printf '\n%5d s  %s' $((SECONDS - stage_start)) "$stage_name")
    fi
}

finish() {
    end_stage
    printf '%s\n%5d s  In all\n' "$stage_times" "$SECONDS"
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

# Builds the wheel with the README's environment, and prints its path.
build_wheel() {
    .venv/bin/pip wheel -q --no-deps -w "$scratch" . >&2 && echo "$scratch"/*.whl
}
