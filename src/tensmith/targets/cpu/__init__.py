"""CPU targets: instruction sets as data, generated C, and the compiler that builds it."""
