"""What each instruction set has for the helpers that `spelling.py` defines portably.

Products of words are assembly, so that they need no newer compiler, nor any flag.
"""


def _assembly(name: str, parameters: str, text: str, register: str, kind: str = "f32v") -> str:
    """A function of one instruction, in which %0 is the result and %1 is the first parameter."""
    declared = ", ".join(f"{kind} {parameter}" for parameter in parameters.split())
    inputs = ", ".join(f'"{register}"({parameter})' for parameter in parameters.split())
    return (
        f"INLINE {kind} {name}({declared}) {{\n"
        f'  {kind} result;\n  __asm__("{text}" : "={register}"(result) : {inputs});\n'
        "  return result;\n}"
    )


def _low_half(text: str, register: str, *operands: str) -> dict[str, str]:
    inputs = ", ".join(f'"{register}"({x})' for x in ("x", *operands))
    return {
        "low_half_i32v": (
            "INLINE f32v low_half_i32v(i32v x) {\n  f32v y;\n"
            f'  __asm__("{text}" : "={register}"(y) : {inputs});\n  return y;\n}}'
        )
    }


def _from_half(text: str, result: str, operand: str) -> dict[str, str]:
    return {
        "from_half_i16v": (
            "INLINE f32v from_half_i16v(i16v x) {\n  f32v y;\n"
            f'  __asm__("{text}" : "={result}"(y) : "{operand}"(x));\n  return y;\n}}'
        )
    }


_HALVES = {
    **_from_half("vcvtph2ps %1, %0", "v", "vm"),
    "to_half_f32v": (
        "INLINE i16v to_half_f32v(f32v x) {\n"
        '  i16v y;\n  __asm__("vcvtps2ph $0, %1, %0" : "=x"(y) : "x"(x));\n  return y;\n}'
    ),
}


def _roots(register: str, **texts: str) -> dict[str, str]:
    """By type. The compilers' own would call the maths library, unless a flag forbade it."""
    return {
        f"sqrt_{kind}": _assembly(f"sqrt_{kind}", "x", text, register, kind)
        for kind, text in texts.items()
    }


SSE2 = _roots("x", f32="sqrtss %1, %0", f64="sqrtsd %1, %0", f32v="sqrtps %1, %0")

_SCALAR_FMA = {
    "fma_f32": "#define fma_f32 __builtin_fmaf",
    "fma_f64": "#define fma_f64 __builtin_fma",
}


def _x86(fma: str) -> dict[str, str]:
    return _SCALAR_FMA | {
        "fma_f32v": (
            "#if __has_builtin(__builtin_elementwise_fma)\n"
            "#define fma_f32v __builtin_elementwise_fma\n"
            f"#else\n#define fma_f32v(a, b, c) {fma}\n#endif"
        ),
        "fma_f64v": (
            "INLINE f64v fma_f64v(f64v a, f64v b, f64v c) {\n"
            "  f64h low = {LOW(c)}, high = {HIGH(c)};\n"
            + "".join(
                f'  __asm__("vfmadd231pd %1, %2, %0" : "+v"({half.lower()})\n'
                f'          : "v"((f64h){{{half}(a)}}), "v"((f64h){{{half}(b)}}));\n'
                for half in ("LOW", "HIGH")
            )
            + "  return (f64v){LOW(low), LOW(high)};\n}"
        ),
        # With the operands in this order, a NaN in x is the result.
        "at_least_f32v": _assembly("at_least_f32v", "x bound", "vmaxps %1, %2, %0", "v"),
        "at_most_f32v": _assembly("at_most_f32v", "x bound", "vminps %1, %2, %0", "v"),
        "at_least_i32v": _assembly("at_least_i32v", "x bound", "vpmaxsd %1, %2, %0", "v", "i32v"),
        "at_most_i32v": _assembly("at_most_i32v", "x bound", "vpminsd %1, %2, %0", "v", "i32v"),
        **_roots("v", f32="vsqrtss %1, %1, %0", f64="vsqrtsd %1, %1, %0", f32v="vsqrtps %1, %0"),
    }


def _dot(
    name: str, lines: str, register: str, total: str = "i32v", operands: str = ""
) -> dict[str, str]:
    """Adds to %[c] what it makes of %[a] and %[b]. It may use %[t] and %[u] on the way."""
    spare = [temporary for temporary in "tu" if f"%[{temporary}]" in lines]
    outputs = [f'[c] "+{register}"(c)', *(f'[{x}] "=&{register}"({x})' for x in spare)]
    inputs = [f'[{x}] "{register}"({x})' for x in "ab"] + [operands] * bool(operands)
    text = "\\n".join(lines.split("; "))
    return {
        f"{name}_{total}": (
            f"INLINE {total} {name}_{total}(i32v a, i32v b, {total} c) {{\n"
            + "".join(f"  i32v {x};\n" for x in spare)
            + f'  __asm__("{text}"\n          : {", ".join(outputs)} : {", ".join(inputs)});\n'
            "  return c;\n}"
        )
    }


def _for_gcc(name: str, text: str) -> dict[str, str]:
    """A conversion that clang finds by itself. The name is `to_TARGET_SOURCEv`."""
    _, target, source = name.split("_")
    return {
        name: (
            f"#ifdef __clang__\n#define {name}(x) CONVERT(x, {target}v)\n#else\n"
            f"INLINE {target}v {name}({source} x) {{\n"
            f"  {target}v y;\n  {text};\n  return y;\n}}\n#endif"
        )
    }


_X86_BYTES = {
    **_dot(
        "dot_u8_pairs",
        "vpmaddubsw %[b], %[a], %[t]; vpmaddwd %[ones], %[t], %[t]; vpaddd %[t], %[c], %[c]",
        "v",
        operands='[ones] "v"((halves){0} + 1)',
    ),
    **_dot("dot_s16", "vpmaddwd %[b], %[a], %[t]; vpaddd %[t], %[c], %[c]", "v"),
    # vpmaddubsw would saturate, so the bytes are widened first.
    "dot_u8_i32v": (
        "INLINE i32v dot_u8_i32v(i32v a, i32v b, i32v c) {\n  i32v t;\n"
        '  __asm__("vpmaddwd %2, %3, %1\\nvpaddd %1, %0, %0\\n"\n'
        '          "vpmaddwd %4, %5, %1\\nvpaddd %1, %0, %0"\n'
        '          : "+&v"(c), "=&v"(t)\n'
        '          : "v"(EVEN_UNSIGNED(a)), "v"(EVEN_SIGNED(b)),\n'
        '            "v"(ODD_UNSIGNED(a)), "v"(ODD_SIGNED(b)));\n'
        "  return c;\n}"
    ),
    **_for_gcc("to_i32_u8v", '__asm__("vpmovzxbd %1, %0" : "=v"(y) : "vm"(x))'),
    **_for_gcc("to_i32_i8v", '__asm__("vpmovsxbd %1, %0" : "=v"(y) : "vm"(x))'),
    # gcc 12 crashes if it can merge this with a load before it and a comparison after it.
    **_for_gcc("to_f64_f32v", '__asm__("" : "+v"(x)); y = CONVERT(x, f64v)'),
}


def _extreme(name: str, instruction: str) -> dict[str, str]:
    """The instruction passes on a NaN of a's, and the mask keeps one of b's."""
    return {
        f"{name}_f32v": (
            f"INLINE f32v {name}_f32v(f32v a, f32v b) {{\n  unsigned short ordered;\n"
            f'  __asm__("vcmpordps %0, %0, %1\\n{instruction} %2, %0, %0%{{%1%}}"\n'
            '          : "+v"(b), "=&Yk"(ordered) : "v"(a));\n  return b;\n}'
        )
    }


def _saturating(lanes: int, store: str) -> dict[str, str]:
    """Packing works on each 16 bytes apart, so a permutation then brings each vector together."""
    order = ", ".join(str(4 * part + n) for n in range(4) for part in range(lanes // 4))
    return {
        "nearest_f32v": (
            "INLINE i32v nearest_f32v(f32v x) {\n  i32v y;\n"
            '  __asm__("vcvtps2dq %1, %0" : "=v"(y) : "v"(x));\n  return y;\n}'
        ),
        "pack_i32v": _assembly("pack_i32v", "a b", "vpackssdw %2, %1, %0", "v", "i32v"),
        "pack_again_i32v": (
            "INLINE i32v pack_again_i32v(i32v a, i32v b) {\n  i32v y;\n"
            '  __asm__("vpackuswb %2, %1, %0" : "=v"(y) : "v"(a), "v"(b));\n'
            f'  __asm__("vpermd %0, %1, %0" : "+v"(y) : "v"((i32v){{{order}}}));\n'
            "  return y;\n}"
        ),
        "store_quarter_i32v": f"#define store_quarter_i32v(p, x, n) {store}",
    }


def _with_byte(number: int) -> dict[str, str]:
    """The load puts all 16 bytes into each quarter, and there a masked shuffle picks four."""
    name, mask = f"with_byte_{number}_u8v", 0x1111111111111111 << number
    return {
        name: (
            f"INLINE i32v {name}(i32v word, u8v x) {{\n"
            "  typedef int four __attribute__((vector_size(16)));\n#ifdef __clang__\n"
            f"  const i32v all = __builtin_shufflevector((four)x, (four)x{', 0, 1, 2, 3' * 4});\n"
            "#else\n"
            "  const i32v all = __builtin_ia32_broadcasti32x4_512((four)x, word, -1);\n#endif\n"
            '  __asm__("vpshufb %2, %1, %0%{%3%}" : "+v"(word)\n'
            f'          : "v"(all), "v"(LANES * 0x01010101), "Yk"({mask:#x}ull));\n'
            "  return word;\n}"
        )
    }


AVX512 = {
    **_x86("__builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4)"),
    **_X86_BYTES,
    **_low_half(r"vpmovdw %1, %t0\nvcvtph2ps %t0, %0", "v"),
    **_HALVES,
    **_extreme("maximum", "vmaxps"),
    **_extreme("minimum", "vminps"),
    **_saturating(16, '__asm__("vextracti32x4 $" #n ", %1, %0" : "=m"(*(u8u *)(p)) : "v"(x))'),
    "saturate_i32v": (
        "INLINE u8v saturate_i32v(i32v x) {\n  u8v y;\n"
        '  __asm__("vpmaxsd %1, %0, %0" : "+v"(x) : "v"((i32v){0}));\n'
        '  __asm__("vpmovusdb %1, %0" : "=v"(y) : "v"(x));\n  return y;\n}'
    ),
    **_with_byte(1),
    **_with_byte(2),
    **_with_byte(3),
    "scale_f32v": _assembly("scale_f32v", "x n", "vscalefps %2, %1, %0", "v"),
    **_for_gcc("to_u8_i32v", '__asm__("vpmovdb %1, %0" : "=vm"(y) : "v"(x))'),
    **_for_gcc("to_i8_i32v", '__asm__("vpmovdb %1, %0" : "=vm"(y) : "v"(x))'),
    **_for_gcc("to_i16_i32v", '__asm__("vpmovdw %1, %0" : "=vm"(y) : "v"(x))'),
    "load_first_f32v": (
        "#define load_first_f32v(p, n) __builtin_ia32_loadups512_mask(p, (f32v){0}, (1 << (n)) - 1)"
    ),
    "store_first_f32v": (
        "#define store_first_f32v(p, n, x) __builtin_ia32_storeups512_mask(p, x, (1 << (n)) - 1)"
    ),
    "load_where_f32v": (
        "#define load_where_f32v(p, mask) "
        "__builtin_ia32_loadups512_mask(p, (f32v){0}, __builtin_ia32_cvtd2mask512(mask))"
    ),
    "store_where_f32v": (
        "#define store_where_f32v(p, mask, x) "
        "__builtin_ia32_storeups512_mask(p, x, __builtin_ia32_cvtd2mask512(mask))"
    ),
    "load_first_i32v": (
        "#define load_first_i32v(p, n) "
        "(i32v)__builtin_ia32_loadups512_mask((const f32 *)(p), (f32v){0}, (1 << (n)) - 1)"
    ),
    "store_first_i32v": (
        "#define store_first_i32v(p, n, x) "
        "__builtin_ia32_storeups512_mask((f32 *)(p), (f32v)(x), (1 << (n)) - 1)"
    ),
    "load_first_u8v": (
        "typedef char bytes __attribute__((vector_size(16)));\n"
        "#define load_first_u8v(p, n) "
        "(u8v)__builtin_ia32_loaddquqi128_mask((const void *)(p), (bytes){0}, (1 << (n)) - 1)"
    ),
    "store_first_u8v": (
        "typedef char bytes __attribute__((vector_size(16)));\n"
        "#define store_first_u8v(p, n, x) "
        "__builtin_ia32_storedquqi128_mask((void *)(p), (bytes)(x), (1 << (n)) - 1)"
    ),
}
AVX512_VNNI = _dot("dot_u8", "vpdpbusd %[b], %[a], %[c]", "v")
AVX512_BF16 = {
    **_dot("dot_bf16", "vdpbf16ps %[b], %[a], %[c]", "v", "f32v"),
    "to_bf16_f32v": (
        "INLINE i16v to_bf16_f32v(f32v x) {\n"
        '  i16v y;\n  __asm__("vcvtneps2bf16 %1, %0" : "=v"(y) : "v"(x));\n  return y;\n}'
    ),
}

AVX2 = {
    **_x86("__builtin_ia32_vfmaddps256(a, b, c)"),
    **_X86_BYTES,
    **_low_half(  # Every CPU with AVX2 has F16C.
        r"vpshufb %2, %1, %0\nvpermq $8, %0, %0\nvcvtph2ps %x0, %0",
        "x",
        "(i32v){0x05040100, 0x0D0C0908, 0, 0, 0x05040100, 0x0D0C0908}",
    ),
    **_HALVES,
    # vpmaddubsw takes one operand without its sign, and so the other gets that.
    "dot_s8_symmetric_i32v": (
        "INLINE i32v dot_s8_symmetric_i32v(i32v a, i32v b, i32v c) {\n  i32v size, t;\n"
        '  __asm__("vpabsb %1, %0" : "=x"(size) : "x"(a));\n'
        '  __asm__("vpsignb %2, %3, %1\\nvpmaddubsw %1, %4, %1\\n"\n'
        '          "vpmaddwd %5, %1, %1\\nvpaddd %1, %0, %0"\n'
        '          : "+x"(c), "=&x"(t) : "x"(a), "x"(b), "x"(size), "x"((halves){0} + 1));\n'
        "  return c;\n}"
    ),
    **_saturating(8, "(*(u8u *)(p) = (u8v)((i64 __attribute__((vector_size(32))))(x))[n])"),
    "saturate_i32v": (
        "INLINE u8v saturate_i32v(i32v x) {\n"
        "  i64 y __attribute__((vector_size(16))); /* clang has no register for a u8v */\n"
        '  __asm__("vextracti128 $1, %1, %0\\nvpackssdw %0, %x1, %0\\nvpackuswb %0, %0, %0"\n'
        '          : "=&x"(y) : "x"(x));\n  return (u8v)y[0];\n}'
    ),
    **_for_gcc(
        "to_u8_i32v",
        "i32v t, u;\n"
        '  __asm__("vpshufb %4, %3, %1\\nvextracti128 $1, %1, %x2\\nvpunpckldq %x2, %x1, %x0"\n'
        '          : "=x"(y), "=x"(t), "=x"(u) : "x"(x), "xm"((i32v){0} + 0x0c080400))',
    ),
    "load_first_f32v": (
        "#define load_first_f32v(p, n) "
        "__builtin_ia32_maskloadps256((const f32v *)(p), LANES < (i32)(n))"
    ),
    "store_first_f32v": (
        "#define store_first_f32v(p, n, x) "
        "__builtin_ia32_maskstoreps256((f32v *)(p), LANES < (i32)(n), x)"
    ),
    "load_first_i32v": (
        "#define load_first_i32v(p, n) "
        "(i32v)__builtin_ia32_maskloadps256((const f32v *)(p), LANES < (i32)(n))"
    ),
    "load_where_f32v": (
        "#define load_where_f32v(p, mask) __builtin_ia32_maskloadps256((const f32v *)(p), mask)"
    ),
    "store_where_f32v": (
        "#define store_where_f32v(p, mask, x) __builtin_ia32_maskstoreps256((f32v *)(p), mask, x)"
    ),
}
AVX2_VNNI = _dot("dot_u8", "%{vex%} vpdpbusd %[b], %[a], %[c]", "x")


def _in_order(name: str, text: str, total: str, left: str, right: str) -> dict[str, str]:
    """Adds a product to %0. It is volatile, or clang would load far ahead and spill the sums."""
    return {
        f"{name}_{total}": (
            f"INLINE {total} {name}_{total}({left} a, {right} b, {total} c) {{\n"
            f'  __asm__ volatile("{text}" : "+w"(c) : "w"(a), "w"(b));\n  return c;\n}}'
        )
    }


_PRODUCTS = "smull %[t].8h, %[a].8b, %[b].8b; smull2 %[u].8h, %[a].16b, %[b].16b"
NEON = {
    **_SCALAR_FMA,
    **_low_half(r"xtn %0.4h, %1.4s\nfcvtl %0.4s, %0.4h", "w"),
    **_from_half("fcvtl %0.4s, %1.4h", "w", "w"),
    "fma_f32v": (
        "INLINE f32v fma_f32v(f32v a, f32v b, f32v c) {\n"
        '  __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));\n'
        "  return c;\n}"
    ),
    **_in_order("fma_by_element", "fmla %0.4s, %2.4s, %1.s[0]", "f32v", "f32", "f32v"),
    "at_least_f32v": _assembly("at_least_f32v", "x bound", "fmax %0.4s, %1.4s, %2.4s", "w"),
    "at_most_f32v": _assembly("at_most_f32v", "x bound", "fmin %0.4s, %1.4s, %2.4s", "w"),
    "at_least_i32v": _assembly("at_least_i32v", "x bound", "smax %0.4s, %1.4s, %2.4s", "w", "i32v"),
    "at_most_i32v": _assembly("at_most_i32v", "x bound", "smin %0.4s, %1.4s, %2.4s", "w", "i32v"),
    "load_first_i32v": (
        "INLINE i32v load_first_i32v(const void *p, ix n) {\n  i32v x = {0};\n"
        "  if (__builtin_constant_p(n) && n == 2)\n"
        '    __asm__("ldr %d0, %1" : "=w"(x) : "m"(*(const char (*)[8])p));\n'
        "  else\n    UNROLLED FOR_LANES(4) if (lane < n) x[lane] = ((const word *)p)[lane];\n"
        "  return x;\n}"
    ),
    **_roots("w", f32="fsqrt %s0, %s1", f64="fsqrt %d0, %d1", f32v="fsqrt %0.4s, %1.4s"),
    **_dot(
        "dot_s8_pairs", f"{_PRODUCTS}; addp %[t].8h, %[t].8h, %[u].8h; sadalp %[c].4s, %[t].8h", "w"
    ),
    **_dot(
        "dot_s8",
        f"{_PRODUCTS}; saddlp %[t].4s, %[t].8h; saddlp %[u].4s, %[u].8h; "
        "addp %[t].4s, %[t].4s, %[u].4s; add %[c].4s, %[c].4s, %[t].4s",
        "w",
    ),
}
_DOT, _MMLA = r".arch armv8.2-a+dotprod\n", r".arch armv8.2-a+dotprod+i8mm+bf16\n"
NEON_DOT = {
    **_dot("dot_s8", f"{_DOT}sdot %[c].4s, %[a].16b, %[b].16b", "w"),
    **_in_order("dot_s8_by_element", f"{_DOT}sdot %0.4s, %2.16b, %1.4b[0]", "i32v", "i32", "i32v"),
}
NEON_MMLA = {
    **_dot("dot_bf16", f"{_MMLA}bfdot %[c].4s, %[a].8h, %[b].8h", "w", "f32v"),
    **_in_order("dot_s8_block", f"{_MMLA}smmla %0.4s, %1.16b, %2.16b", "i32v", "i32v", "i32v"),
    **_in_order("dot_bf16_block", f"{_MMLA}bfmmla %0.4s, %1.8h, %2.8h", "f32v", "i32v", "i32v"),
}

# A compiler spreads each word once, however many products it is in.
_SMLAD = """(i32v a, i32v b, i32v c) {
  i32 a02, a13, b02, b13, sum = c[0];
  __asm__("sxtb16 %0, %1" : "=r"(a02) : "r"(a[0]));
  __asm__("sxtb16 %0, %1, ror #8" : "=r"(a13) : "r"(a[0]));
  __asm__("sxtb16 %0, %1" : "=r"(b02) : "r"(b[0]));
  __asm__("sxtb16 %0, %1, ror #8" : "=r"(b13) : "r"(b[0]));
  __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(a02), "r"(b02));
  __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(a13), "r"(b13));
  return (i32v){sum};
}"""
ARM_DSP = {
    "dot_s8_i32v": f"INLINE i32v dot_s8_i32v{_SMLAD}",
    "sqrt_f32": (
        f"#if __ARM_FP & 4\n{_assembly('sqrt_f32', 'x', 'vsqrt.f32 %0, %1', 't', 'f32')}\n"
        "#else\n#define sqrt_f32 __builtin_sqrtf\n#endif"
    ),
}
