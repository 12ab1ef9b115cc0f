# Numba keys its cache by the exact CPU model, so kernels built for the builder's would miss on most other machines.
# Any CPU of level x86-64-v3 uses that one target instead. On the rest, Numba compiles for the CPU that it finds.
choose_kernel_target() {
    [ -z "${NUMBA_CPU_NAME-}" ] || return 0
    flags=" $(grep -m 1 '^flags' "$1" || true) "
    for flag in abm avx avx2 bmi1 bmi2 f16c fma movbe xsave; do
        case "$flags" in
        *" $flag "*) ;;
        *) return 0 ;;
        esac
    done
    export NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=
}
