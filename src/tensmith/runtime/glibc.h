/* Binds to versions that glibc 2.17 has, so that a library built on a new system loads on an old
   one. Those that came later, when libpthread joined libc, are the same functions. */
#if defined(__GLIBC__) && (defined(__x86_64__) || defined(__aarch64__))
#ifdef __x86_64__
#define BIND_OLDEST(name) __asm__(".symver " #name ", " #name "@GLIBC_2.2.5");
#else
#define BIND_OLDEST(name) __asm__(".symver " #name ", " #name "@GLIBC_2.17");
#endif
BIND_OLDEST(pthread_create)
BIND_OLDEST(pthread_attr_setstacksize)
BIND_OLDEST(pthread_sigmask)
#endif
