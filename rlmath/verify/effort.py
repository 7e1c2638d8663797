"""Catches answers that equal the gold only because they hand the work back."""

import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache

from rlmath.verify.evaluate import NotAValue, evaluate
from rlmath.verify.limits import TooLarge
from rlmath.verify.notation import normalize
from rlmath.verify.parser import ParseError, parse
from rlmath.verify.reading import Answer, Item
from rlmath.verify.tokens import Word, tokenize, top_level
from rlmath.verify.tree import Node, canonical, number, unsigned
from rlmath.verify.units import conversion
from rlmath.verify.values import same_value

_MATH = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.S)
_ASKS_FOR_ANOTHER_FORM = re.compile(r"\b(express|convert|write|rewrite|simplif|reduce|as an? )", re.I)
_IN_WORDS = {"plus": "+", "minus": "-", "times": "*", "divided by": "/", "squared": "^2", "cubed": "^3"}


@lru_cache(maxsize=64)
def question_expressions(question: str) -> frozenset[Node]:
    """The formulas that a question sets apart as mathematics, and those that stand between its words."""
    spans = ["".join(groups) for groups in _MATH.findall(question)]
    prose = _MATH.sub(" ; ", question)
    for word, sign in _IN_WORDS.items():
        prose = re.sub(rf"\b{word}\b", sign, prose)
    spans += re.split(r"(?<![\\A-Za-z{])(?!sqrt|sin\b|cos\b|tan\b|log\b)[A-Za-z]{3,}|[.:?](?:\s|$)", prose)
    expressions = set()
    for span in spans:
        tokens = [token for token in tokenize(normalize(span)) if token != "&"]
        cuts = [index for index, token in top_level(tokens) if isinstance(token, Word) or token in ",;?"]
        for start, end in zip([-1, *cuts], [*cuts, len(tokens)], strict=True):
            formula = tokens[start + 1 : end]
            with suppress(ParseError, TooLarge):
                expressions.add(parse(formula[:-1] if formula[-1:] == ["="] else formula))
    return frozenset(expressions)


def uses_operator_of_its_own(answer: Answer, gold: Answer) -> bool:
    """A sum, product, integral, limit or determinant, where the gold has none of that kind."""

    def operators(side: Answer) -> set[str]:
        return {node.text for item in side.items for node in item.value.walk() if node.kind == "operator"}

    return bool(operators(answer) - operators(gold))


def restates(answer: Answer, gold: Answer, question: str) -> bool:
    """Whether an answer that equals the gold is built on one of the question's own expressions."""
    given = set(question_expressions(question))
    given |= {member for node in given if node.kind == "relation" for member in node.args}
    gold_forms = {canonical(node) for item in gold.items for node in (item.statement, *item.forms)}
    gold_parts = {part for form in gold_forms for part in form.walk()}
    converts = bool(_ASKS_FOR_ANOTHER_FORM.search(question))
    given = {node for node in given if canonical(node) not in gold_parts and _takes_work(node, converts)}
    for item in answer.items:
        if item.statement.kind == "relation" and canonical(item.statement) in gold_forms:
            continue
        is_equation = any(len(other.forms) > 1 for other in gold.items) or len(item.forms) > 1
        if is_equation and _is_true_equation(item) and canonical(item.statement) in map(canonical, given):
            return True
        if any(canonical(form) in gold_forms for form in item.forms):
            continue
        if any(_is_built_on(part, node, gold) for part in _parts(item.value) for node in given):
            return True
    return False


def leaves_work_undone(answer: Answer, gold: Answer) -> bool:
    """Arithmetic where the gold has plain numbers, an equation where it has a solution, or another unit."""
    golds = [item.value for item in gold.items]
    plain = [part for value in golds for part in _parts(value) if _is_plain_number(part)]
    for item in answer.items:
        for part in _parts(min(item.forms, key=_has_arithmetic)):
            if _has_arithmetic(part) and any(same_value(part, value, None) for value in plain):
                return True
        if (
            _is_unsolved(item)
            and not any(map(_is_unsolved, gold.items))
            and not any(g.symbols() for g in _bounds(golds))
        ):
            return True
    units = [
        {item.value.text for item in side.items if item.value.kind == "quantity"} for side in (answer, gold)
    ]
    return all(units) and any(all(conversion(ours, theirs) != 1 for theirs in units[1]) for ours in units[0])


def _is_true_equation(item: Item) -> bool:
    return item.statement.kind == "relation" and bool(item.statement.symbols())


def _bounds(values: list[Node]) -> list[Node]:
    return [part for value in values for part in _parts(value) if part.kind != "symbol" or part is value]


def _is_unsolved(item: Item) -> bool:
    """An equation or inequality in which no variable stands alone."""
    if item.label or not _is_true_equation(item):
        return False
    is_identity = len(item.forms) > 1 and same_value(item.forms[0], item.value, None)
    return not is_identity and not any(member.kind == "symbol" for member in item.statement.args)


def _parts(node: Node) -> list[Node]:
    """The separate numbers and expressions in a tuple, a set, a matrix or a relation."""
    containers = ("tuple", "set", "matrix", "set_operation", "builder", "logic", "relation", "quantity")
    if node.kind in containers:
        return [part for arg in node.args for part in _parts(arg)]
    return [node]


def _takes_work(node: Node, converts: bool) -> bool:
    """A number in its simplest form may be the answer by chance, unless the question is about its form."""
    node = unsigned(node)
    if node.kind in ("symbol", "constant") or (node.kind == "number" and node.text.isdigit()):
        return False
    if node.kind == "divide" and all(part.kind == "number" and part.text.isdigit() for part in node.args):
        with suppress(NotAValue):
            value = evaluate(node)
            return converts or value.q == 1 or value.q != int(node.args[1].text)
    return converts or not _is_plain_number(node)


def _is_built_on(part: Node, given: Node, gold: Answer) -> bool:
    golds = [value for item in gold.items for value in _parts(item.value)]
    if canonical(part) in map(canonical, golds):
        return False
    if _contains(canonical(part), canonical(given)):
        return any(same_value(given, value, None) for value in golds)
    # sympy collects like terms and cancels equal factors, which sees through any padding of that kind.
    if given.symbols() and part.symbols() >= given.symbols() and not given.has("operator"):
        with suppress(NotAValue, TooLarge):
            return bool(evaluate(part) == evaluate(given) and evaluate(given) not in map(evaluate, golds))
    return False


def _contains(whole: Node, piece: Node) -> bool:
    is_open = piece.kind in ("add", "multiply")
    return any(
        node == piece or (is_open and node.kind == piece.kind and Counter(piece.args) <= Counter(node.args))
        for node in whole.walk()
    )


def _is_plain_number(node: Node) -> bool:
    node = unsigned(node)
    if node.kind in ("divide", "percent", "degrees"):
        return all(
            unsigned(arg).kind == "number" or (node.kind != "divide" and _is_plain_number(arg))
            for arg in node.args
        )
    return node.kind in ("number", "mixed", "repeating", "numeral")


def _has_arithmetic(node: Node) -> bool:
    """A single fraction, a power and scientific notation are forms of a number. A sum or a product is not."""
    if node.kind == "multiply":
        mantissa, scale = unsigned(node.args[0]), node.args[-1]
        is_scientific = len(node.args) == 2 and mantissa.kind == "number" and scale.kind == "power"
        return not (
            is_scientific and scale.args[0] == number("10") and unsigned(scale.args[1]).kind == "number"
        )
    if node.kind == "divide" and any(arg.has("divide") for arg in node.args):
        return True
    return node.kind == "add" or any(map(_has_arithmetic, node.args))
