#!/bin/sh
# Exports rules.py, links main.c with it, and runs the program: build.sh [FOLDER]
set -eu
here=$(dirname "$0")
out=${1:-build/export_c}

"${PYTHON:-python3}" -m akg_compare export "$here/rules.py:in_range" float32:n float float -o "$out/kernel"
cc "$here/main.c" -o "$out/main" -I"$out/kernel" -L"$out/kernel" -lac_in_range -Wl,-rpath,'$ORIGIN/kernel'
"$out/main"
