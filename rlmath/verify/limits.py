"""The bounds on one check. `docs/verifier.md` lists them."""

MAX_CHARACTERS = 4000  # of an answer or a gold; a response may be any length
MAX_QUESTION_CHARACTERS = 8000  # searched for restated expressions, counting from the end
MAX_NESTING = 200
MAX_ITEMS = 200
MAX_BITS = 2**18  # a larger power or factorial is compared by its form, never computed
CPU_SECONDS = 0.7
WALL_SECONDS = 10.0  # a backstop for a worker that is stuck without computing
MEMORY_BYTES = 768 * 2**20


class TooLarge(Exception):
    """An answer is over one of the limits."""
