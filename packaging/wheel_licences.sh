#!/bin/bash
# Adds to a wheel that auditwheel has repaired the licences of the libraries in it, from the system's
# packages. It needs the `wheel` program.
set -euo pipefail

wheel_file=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
wheel unpack --dest "$scratch" "$wheel_file" >/dev/null
tree=$(echo "$scratch"/*)
licences=$(echo "$tree"/*.dist-info)/licenses
mkdir -p "$licences/common-licenses"

add() {
    local name=$1 pattern=$2 package
    package=$(dpkg-query --search "$pattern" | sed -n '/^diversion /!s/[,:] .*//p' | sed -n 1p)
    install -D -m 644 "/usr/share/doc/${package%:*}/copyright" "$licences/${package%:*}/copyright"
    dpkg-query --show --showformat "$name"'\t${Package}\t${source:Package}\t${source:Version}\n' \
        "$package" >>"$licences/libraries.tsv"
}

printf 'library\tpackage\tsource package\tversion\n' >"$licences/libraries.tsv"
for library in "$tree"/gpud.libs/*; do
    name=${library##*/}
    # auditwheel puts a hash before the first dot.
    add "$name" "/*lib/*/$(sed -E 's/-[0-9a-f]{8}\././' <<<"$name")"
done
add xxhash.h /usr/include/xxhash.h # It is compiled in.

# A package's notice names the usual licences rather than quote them.
cp -L /usr/share/common-licenses/* "$licences/common-licenses"
wheel pack --dest-dir "${wheel_file%/*}" "$tree" >/dev/null
