#!/usr/bin/env bash
# Usage: run.sh FOLDER [SECONDS [WORKERS]]
#
# Runs the fuzzers in FOLDER, each on WORKERS cores of its own, and goes on past a finding. Inputs
# that fail are left in FOLDER/found, or in $FOUND. Without SECONDS, each makes a short pass from a
# fixed seed.
set -euo pipefail
folder=$(realpath "$1")
found=${FOUND:-$folder/found}
names=(frames oip slots onnx tensors arrays config settings)
mkdir -p "$found"
export UBSAN_OPTIONS=print_stacktrace=1 OPENBLAS_NUM_THREADS=1

flags=(-max_len=4096 -timeout=25 -rss_limit_mb=3000 -malloc_limit_mb=100000000)
if (($# > 1)); then
    flags+=("-max_total_time=$2" "-fork=${3:-1}" -ignore_crashes=1)
else
    flags+=(-seed=1 -runs=20000)
    rm -rf "$folder/corpus"
fi

fuzz() {
    mkdir -p "$folder/corpus/$1"
    "$folder/fuzz_$1" "${flags[@]}" "-artifact_prefix=$found/$1-" \
        "$folder/corpus/$1" "$folder/seeds/$1" >"$found/$1.log" 2>&1
}

status=0
running=0
for name in "${names[@]}"; do
    if ((running > 0 && (running + 1) * ${3:-1} > $(nproc))); then
        wait -n || status=1
        running=$((running - 1))
    fi
    fuzz "$name" &
    running=$((running + 1))
done
for (( ; running > 0; running--)); do wait -n || status=1; done

for name in "${names[@]}"; do
    count=$(find "$found" -name "$name-*" ! -name "*-slow-unit-*" | wc -l)
    echo "$name: $count found; $(grep '^#[0-9]' "$found/$name.log" | tail -1)"
    grep -E 'ERROR|runtime error' "$found/$name.log" | sed 's/^==[0-9]*==//' | sort -u | head || true
    ((count == 0)) || status=1
done
((status == 0)) || echo "The logs and inputs are in $found. To replay one: $folder/fuzz_NAME FILE"
exit "$status"
