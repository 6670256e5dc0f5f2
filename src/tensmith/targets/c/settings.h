/* The results depend on these settings, so the file makes them for itself. */
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || \
    defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
#error "This file needs exact arithmetic: build it with -fno-fast-math."
#endif
#if defined(__clang__)
#pragma clang diagnostic ignored "-Weverything"
/* clang has no macros for the parts of -ffast-math, and the first of these is not for every CPU. */
#pragma float_control(precise, on)
#pragma clang fp reassociate(off)
#if __clang_major__ >= 18
#pragma clang fp reciprocal(off)
#endif
#pragma STDC FP_CONTRACT OFF
#elif defined(__GNUC__)
#pragma GCC optimize("O2", "fp-contract=off", "wrapv", "no-strict-aliasing", "no-math-errno")
#pragma GCC diagnostic ignored "-Wpsabi"
#pragma GCC diagnostic ignored "-Wpedantic"
#pragma GCC diagnostic ignored "-Woverlength-strings"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#else
#error "This file needs gcc or clang, for their vector extensions."
#endif
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#define TSM_EMBEDDED
#ifdef __ELF__
#define IN_SECTION(name) __attribute__((section(name)))
#else
#define IN_SECTION(name)
#endif
