#!/bin/sh
# Tunes and exports a function in TE, then calls it from C++ and from Python: build.sh [FOLDER [TRIALS]]
set -eu
here=$(dirname "$0")
out=${1:-build/export_te}
python=${PYTHON:-python3}

"$python" "$here/export.py" "$out/kernel" "${2:-32}"

ffi=$("$python" -c 'from importlib.util import find_spec; print(*find_spec("tvm_ffi").submodule_search_locations)')
c++ -std=c++17 "$here/main.cpp" -o "$out/main" -I"$ffi/include" -L"$ffi/lib" -ltvm_ffi -Wl,-rpath,"$ffi/lib"
"$out/main" "$out/kernel"

# This one needs only apache-tvm-ffi and NumPy.
"${BARE_PYTHON:-$python}" "$here/call.py" "$out/kernel"
