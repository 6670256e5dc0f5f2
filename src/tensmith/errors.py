"""The two kinds of failure: one that a user can cause, and one that is ours."""


class TensmithError(RuntimeError):
    """Base of every error that a user can cause. Its text names the cause and the way out."""


class CompilerBug(AssertionError):
    """An invariant of the compiler does not hold. No input should be able to raise this."""
