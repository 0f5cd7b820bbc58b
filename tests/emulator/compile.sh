#!/bin/sh
# Runs the compiler that its arguments name. What was meant for this CPU is built for AVX-512
# instead, and a proxy for it takes its place.
set -eu
case " $* " in
  *" -march=native "*) ;;
  *) exec "$@" ;;
esac
for argument; do
  shift
  [ "${previous-}" = -o ] && output=$argument
  previous=$argument
  [ "$argument" = -march=native ] && argument=-march=skylake-avx512
  set -- "$@" "$argument"
done
"$@"
case $output in
  *.so)
    folder=$(dirname "$OVL_TEST_EMULATOR_DISK")
    library=$(mktemp "$folder/XXXXXXXXXX.so")
    mv "$output" "$library"
    echo "const char kLibrary[] = \"$library\";" |
      g++ -shared -fPIC -Wl,-Bsymbolic "$folder/proxy.o" -x c - -o "$output"
    ;;
esac
