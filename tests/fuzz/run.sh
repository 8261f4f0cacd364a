#!/usr/bin/env bash
# Usage: run.sh FOLDER [SECONDS [WORKERS]]
#
# Runs the fuzzers in FOLDER side by side, each on WORKERS cores, and goes on past a finding. Inputs
# that fail are left in FOLDER/found, or in $FOUND. Without SECONDS, each makes the same short pass
# every time.
set -euo pipefail
folder=$(realpath "$1")
found=${FOUND:-$folder/found}
names=(frames slots onnx tensors arrays)
mkdir -p "$found"
export UBSAN_OPTIONS=print_stacktrace=1 OPENBLAS_NUM_THREADS=1

flags=(-max_len=4096 -timeout=25 -rss_limit_mb=3000 -malloc_limit_mb=100000000)
if (($# > 1)); then
    flags+=("-max_total_time=$2" "-fork=${3:-1}" -ignore_crashes=1)
else
    flags+=(-seed=1 -runs=20000)
    rm -rf "$folder/corpus"
fi

declare -A jobs
for name in "${names[@]}"; do
    mkdir -p "$folder/corpus/$name"
    "$folder/fuzz_$name" "${flags[@]}" "-artifact_prefix=$found/$name-" \
        "$folder/corpus/$name" "$folder/seeds/$name" >"$found/$name.log" 2>&1 &
    jobs[$name]=$!
done

status=0
for name in "${names[@]}"; do
    wait "${jobs[$name]}" || status=1
    count=$(find "$found" -name "$name-*" ! -name "*-slow-unit-*" | wc -l)
    echo "$name: $count found; $(grep '^#[0-9]' "$found/$name.log" | tail -1)"
    grep -E 'ERROR|runtime error' "$found/$name.log" | sed 's/^==[0-9]*==//' | sort -u | head || true
    ((count == 0)) || status=1
done
((status == 0)) || echo "The logs and inputs are in $found. To replay one: $folder/fuzz_NAME FILE"
exit "$status"
