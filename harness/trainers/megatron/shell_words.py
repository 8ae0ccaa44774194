"""Expand the words of a bash script: its variables, quotes and arithmetic.

What only running the script could tell stands in a word as a mark: one private character, for which
`Expander.doubt` gives the reason.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from simpleeval import InvalidExpression, simple_eval
from tree_sitter import Node

from harness.tabular.files import Refusal

_FIRST_MARK = 0xF0000
_MARK = re.compile("[\U000f0000-\U000ffffd]")
BREAK = "\0"  # between the words that an expansion gives
_MAX_WORK = 20_000_000  # characters expanded, and 100 for each statement
_EXPANSIONS = {"expansion", "simple_expansion", "command_substitution", "arithmetic_expansion"}


class Expander:
    def __init__(self, environment: Mapping[str, str]) -> None:
        # A plain variable is an array of one. In a function, "@" has its arguments.
        self.variables = {name: [value] for name, value in environment.items()}
        self._marks: dict[str, str] = {}  # by reason
        self._unset: set[str] = set()  # the marks of variables that are not set
        self._work = 0
        self.defaulted: dict[str, str] = {}  # the value taken for each variable that is not set

    def doubt(self, text: str) -> str:
        """Why a word is not known, or "" if it is."""
        mark = _MARK.search(text)
        return next((why for why, own in self._marks.items() if mark and own == mark[0]), "")

    def is_unset(self, text: str) -> bool:
        return text in self._unset

    def _mark(self, reason: str) -> str:
        return self._marks.setdefault(reason, chr(_FIRST_MARK + len(self._marks) % 0xFFFE))

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise Refusal("the script is too long to follow", "Give the run's log instead.")

    def _words(self, command: Node) -> list[str]:
        fields = command.children_by_field_name
        return self._split([*fields("name"), *fields("argument")])

    def _split(self, nodes: Sequence[Node]) -> list[str]:
        texts = (self._expanded(node, splits=True) for node in nodes if node.type != "comment")
        return [word for text in texts for word in text.split(BREAK) if word]

    def _expanded(self, node: Node, splits: bool = False) -> str:
        text = text_of(node)
        match node.type:
            case "concatenation" | "command_name":
                return "".join(self._expanded(child, splits) for child in node.children)
            case "string":
                return self._quoted(node, 1)
            case "raw_string" | "ansi_c_string":
                return text.removeprefix("$")[1:-1]
            case "brace_expression":
                return self._mark(f"`{text}` is not expanded")
            case kind if kind in _EXPANSIONS:
                self._spend(len(value := self._expansion(node)))
                return re.sub(r"\s+", BREAK, value) if splits else value
        return re.sub(r"\\(.)", r"\1", text)

    def _quoted(self, node: Node, quotes: int) -> str:
        """The text within a node's quotes, with its expansions made."""

        def expansions(node: Node) -> Iterator[Node]:
            for child in node.children:
                yield from [child] if child.type in _EXPANSIONS else expansions(child)

        def literal(start: int, end: int) -> str:
            text = (node.text or b"")[start - node.start_byte : end - node.start_byte].decode()
            return re.sub(r'\\(?:\n|([$`"\\]))', lambda found: found[1] or "", text)

        pieces, start = [], node.start_byte + quotes
        for inner in expansions(node):
            # The grammar may count the space before an expansion as a part of it.
            blanks = len(text := inner.text or b"") - len(text.lstrip())
            pieces += [literal(start, inner.start_byte + blanks), self._expanded(inner)]
            start = inner.end_byte
        return "".join(pieces) + literal(start, node.end_byte - quotes)

    def _expansion(self, node: Node) -> str:
        text = text_of(node).strip()
        if node.type == "arithmetic_expansion":
            inside = self._quoted(node, 0).strip().removeprefix("$")[1:-1]
            return self._arithmetic(inside.replace('"', ""), node)
        if node.type == "command_substitution":
            return self._mark(f"it needs the output of `{shown(node)}`")
        form = r"\$\{?(#(?=\w))?(\w+|[@*])(?:\[([^]]+)\])?(:?[-=+?]|,,|\^\^|\}$|$)"
        if not (found := re.match(form, text)):
            return self._mark(f"`{shown(node)}` is not expanded")
        counts, name, index, operator = found.groups()
        items = self._value(name)
        if index not in ("@", "*") and name not in "@*":
            place = self._arithmetic(index.replace("$", ""), node) if index else "0"
            if self.doubt(place) or (index and self.doubt("".join(items))):
                return self._mark(f"`{shown(node)}` is not known")
            items = items[int(place) :][:1]
        value = (BREAK if "@" in (name, index) else " ").join(items)
        if counts:
            return value if self.doubt(value) else str(len(items if index else value))
        is_missing = self.is_unset(value) or (not value and (":" in operator or not items))
        operands = node.children[3:-1]
        match operator.removeprefix(":"):
            case "-" | "=" if is_missing:
                self.defaulted[name] = value = "".join(map(self._expanded, operands))
                self.variables |= {name: [value]} if "=" in operator else {}
            case "+" if not is_missing or self.is_unset(value):
                other = "".join(map(self._expanded, operands))
                mark = self.doubt(value) and self._mark(f"it depends on ${name}")
                return " ".join(word + mark for word in other.split())
            case ",,":
                return value.lower()
            case "^^":
                return value.upper()
        return value

    def _value(self, name: str) -> list[str]:
        """Outside a function, `$@` is empty, and `$1` is not set."""
        arguments = self.variables.get("@")
        if name in "@*":
            return arguments or []
        if re.fullmatch(r"[1-9]\d?", name) and arguments is not None:
            return arguments[int(name) - 1 :][:1]
        if name not in self.variables:
            self._unset.add(mark := self._mark(f"${name} is not set"))
            return [mark]
        return self.variables[name]

    def _arithmetic(self, formula: str, node: Node) -> str:
        formula = re.sub(r"\b[A-Za-z_]\w*", lambda name: "".join(self._value(name[0])[:1]), formula)
        if mark := _MARK.search(formula):
            return self._mark(f"{self.doubt(mark[0])}, in `{shown(node)}`")
        for operator, in_python in {"/": "//", "&&": " and ", "||": " or ", "\n": " "}.items():
            formula = formula.replace(operator, in_python)
        with suppress(InvalidExpression, SyntaxError, ArithmeticError, TypeError, ValueError):
            if re.fullmatch(r"(\*\* *\d\d?\b|\*(?!\*)|[-+/%()<>=!\d\s]|and|or)+", formula):
                return str(int(simple_eval(formula.strip())))
        return self._mark(f"`{shown(node)}` cannot be worked out")


def unmarked(word: str) -> str:
    return _MARK.sub("", word)


def text_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def shown(node: Node) -> str:
    """The start of a node's first line, for a message."""
    return unmarked(text_of(node)).strip().partition("\n")[0].strip("`")[:60]
