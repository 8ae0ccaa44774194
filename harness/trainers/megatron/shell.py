"""The commands that a bash script would run, with their words expanded. Nothing is run.

After a condition that cannot be decided, the words in which its branches differ each carry a mark.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise, takewhile
from operator import eq, ge, gt, le, lt, ne

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from harness.trainers.megatron.shell_words import BREAK, Expander, shown, text_of

Status = bool | None  # whether a command succeeds; None if that cannot be told


_COMPARISONS = {"-eq": eq, "-ne": ne, "-lt": lt, "-le": le, "-gt": gt, "-ge": ge}
_SUCCEEDS = {":", "true", "cd", "mkdir", "echo", "printf", "set", "source", "."}
_ACTIVATES = re.compile(r"activate|conda|bashrc|profile|^/etc/")  # such a file sets no flags


class _Jump(Exception):
    """An `exit`, `return`, `break` or `continue`, which is its message."""


class Shell(Expander):
    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__(environment)
        self.commands: list[list[str]] = []
        self.sourced: list[str] = []
        self._functions: dict[str, Node] = {}
        self._launcher: list[str] = []  # the words before the `bash -c` that is being read

    def read(self, script: str) -> int | None:
        """Follow a script, or give the line of its first error of syntax."""
        node = _parsed(script)
        if node.has_error:
            while faulty := [child for child in node.children if child.has_error]:
                node = faulty[0]
            return node.start_point.row + 1
        with suppress(_Jump):
            self._run(node)
        return None

    def _run(self, node: Node) -> Status:
        self._spend(100)
        parts = [child for child in node.named_children if child.type != "comment"]
        match node.type:
            case "command":
                return self._command(self._words(node))
            case "redirected_statement":
                return self._redirected(parts)
            case "variable_assignment":
                self._assign(node)
            case "unset_command":
                for name in parts:
                    self.variables[text_of(name)] = []
            case "function_definition":
                self._functions[text_of(parts[0])] = parts[-1]
            case "test_command":
                return self._test(node)
            case "negated_command":
                return _negated(self._run(parts[0]))
            case "list":
                return self._list(
                    parts[0], "&&" in (part.type for part in node.children), parts[-1]
                )
            case "if_statement":
                self._if(node.children)
            case "case_statement":
                self._case(self._expanded(parts[0]), parts[1:])
            case "for_statement":
                self._for(node)
            case "while_statement" | "c_style_for_statement":
                self._either(parts[0], lambda: self._repeat(parts[-1]), lambda: None)
            case "compound_statement" if node.children[0].type == "((":
                return self._computed(node)
            case _:
                return self._all(parts)
        return True

    def _all(self, nodes: Sequence[Node]) -> Status:
        return [True, *(self._run(node) for node in nodes if _is_statement(node))][-1]

    def _command(self, words: list[str]) -> Status:
        name, *rest = words or [":"]
        if name in ("exit", "return", "break", "continue"):
            raise _Jump(name)
        if name in self._functions:
            return self._with_arguments(self._functions[name], rest)
        if name == "eval":
            return self._run(_parsed(" ".join(rest)))
        if name == "test":
            return self._holds(rest)
        if name in ("read", "let", "mapfile", "readarray"):
            for variable in re.findall(r"(?<![\w-])[A-Za-z_]\w*", " ".join(rest)):
                self.variables[variable] = [self._mark(f"${variable} comes from `{name}`")]
        elif name in ("source", "."):
            self.sourced += [path for path in rest[:1] if not _ACTIVATES.search(path)]
        elif name not in _SUCCEEDS:
            self._launch(words)
        return True if name in _SUCCEEDS else False if name == "false" else None

    def _launch(self, words: list[str]) -> None:
        """Record a command or, for `srun bash -c TEXT`, the commands of the text after `srun`."""
        for place, (before, option) in enumerate(pairwise(words[:-1])):
            if re.fullmatch(r"(.*/)?(ba)?sh", before) and re.fullmatch(r"-\w*c", option):
                outer, self._launcher = self._launcher, self._launcher + words[:place]
                with suppress(_Jump):
                    self._with_arguments(_parsed(words[place + 2]), words[place + 4 :])
                self._launcher = outer
                return
        self.commands.append(self._launcher + words)

    def _with_arguments(self, body: Node, arguments: list[str]) -> Status:
        outer = self.variables.get("@")
        self.variables["@"] = arguments
        try:
            return self._run(body)
        except _Jump as jump:
            if str(jump) == "exit":
                raise
            return None
        finally:
            del self.variables["@"]
            self.variables |= {} if outer is None else {"@": outer}

    def _redirected(self, parts: Sequence[Node]) -> Status:
        body, *redirects = parts
        if body.type != "command":
            return self._run(body)
        words = self._words(body)
        for redirect in redirects:  # which the grammar gives the words that follow them
            words += self._split(redirect.children_by_field_name("destination")[1:])
        texts = [part for one in redirects for part in one.children if part.type == "heredoc_body"]
        if texts and words[:1] == ["read"]:
            self.variables[words[-1]] = [self._quoted(texts[0], 0).strip()]
            return None
        return self._command(words)

    def _assign(self, node: Node) -> None:
        target, operator, *given = node.children
        name = text_of(target).partition("[")[0]
        appends = operator.type == "+="
        if target.type == "subscript":
            value = [self._mark(f"${name} is set item by item")]
        elif given and given[0].type == "array":
            value = self._split(given[0].named_children)
            value = self._value(name) + value if appends and name in self.variables else value
        else:
            text = "".join(map(self._expanded, given)).replace(BREAK, " ")
            first, *rest = (self.variables.get(name) if appends else None) or [""]
            value = [first + text, *rest]
        self.variables[name] = value

    def _list(self, first: Node, needs_both: bool, second: Node) -> Status:
        if (status := self._run(first)) is not None:
            return self._run(second) if status == needs_both else status
        statuses: list[Status] = []
        self._either(first, lambda: statuses.append(self._run(second)), lambda: None)
        return not needs_both if statuses == [not needs_both] else None

    def _if(self, parts: Sequence[Node]) -> None:
        """`parts` begin with `if`, `elif` or `else`, and end with the clauses that follow."""
        clauses = [part for part in parts if part.type in ("elif_clause", "else_clause")]
        own = [part for part in parts if part not in clauses]
        then = next((place for place, part in enumerate(own) if part.type == "then"), 0)

        def otherwise() -> None:
            if clauses:
                self._if([*clauses[0].children, *clauses[1:]])

        if (status := self._all(own[:then])) is None:
            self._either(own[1], lambda: self._all(own[then:]), otherwise)
        elif status:
            self._all(own[then:])
        else:
            otherwise()

    def _case(self, value: str, items: Sequence[Node]) -> None:
        for place, item in enumerate(items):
            patterns = item.children_by_field_name("value")
            body = partial(self._all, [p for p in item.named_children if p not in patterns])
            texts = [self._expanded(pattern) for pattern in patterns]
            if "*" not in texts and self.doubt(value + "".join(texts)):
                rest = partial(self._case, value, items[place + 1 :])
                return self._either(item.parent or item, body, rest)
            if any(fnmatchcase(value, text) for text in texts):
                body()
                break
        return None

    def _for(self, node: Node) -> None:
        name, *_, body = node.named_children
        for value in self._split(node.children_by_field_name("value")):
            self.variables[text_of(name)] = [value]
            if not self._repeat(body):
                break

    def _repeat(self, body: Node) -> bool:
        """Run a loop's body once. Gives whether the loop goes on."""
        try:
            self._run(body)
        except _Jump as jump:
            if str(jump) not in ("break", "continue"):
                raise
            return str(jump) == "continue"
        return True

    def _either(self, condition: Node, *branches: Callable[[], object]) -> None:
        """Follow each branch, and mark what they leave different. One that exits starts no run."""
        before, outcomes = self.variables, []
        for branch in branches:
            self._spend(len(before))
            self.variables = dict(before)
            try:
                branch()
            except _Jump as jump:
                if str(jump) == "exit":
                    continue
            outcomes.append(self.variables)
        if not outcomes:
            raise _Jump("exit")
        mark = self._mark(f"it depends on `{shown(condition)}`")
        first, second = outcomes[0], outcomes[-1]
        self.variables = first | second
        for name in self.variables:
            if (one := first.get(name, [""])) != (other := second.get(name, [""])):
                if len(one) == len(other) == 1:
                    merged = _merged(one[0].split(), other[0].split(), mark)
                    self.variables[name] = [" ".join(merged)]
                else:
                    self.variables[name] = _merged(one, other, mark)

    def _test(self, node: Node) -> Status:
        def tokens(node: Node) -> Iterator[str]:
            if node.type.endswith("_expression"):
                yield from (token for child in node.children for token in tokens(child))
            else:
                yield self._expanded(node).replace(BREAK, " ")

        if node.children[0].type == "((":
            return self._computed(node)
        words = [token for child in node.children[1:-1] for token in tokens(child)]
        # `if [ -z "$TP" ]; then TP=2; fi` gives a default, as ${TP:-2} does.
        tested = re.search(r"-z\W+(\w+)", text_of(node))
        is_default = tested and re.search(rf"\b{tested[1]}=", text_of(node.parent or node))
        return (
            True
            if is_default and len(words) == 2 and self.is_unset(words[1])
            else self._holds(words)
        )

    def _holds(self, words: list[str]) -> Status:
        for operators, settles in ((("||", "-o"), True), (("&&", "-a"), False)):
            if "(" not in words and (at := [n for n, w in enumerate(words) if w in operators]):
                both = self._holds(words[: at[0]]), self._holds(words[at[0] + 1 :])
                return settles if settles in both else None if None in both else not settles
        match words:
            case ["!", *rest]:
                return _negated(self._holds(rest))
            case _ if self.doubt("".join(words)):
                return None
            case [text] | ["-n", text]:
                return bool(text)
            case ["-z", text]:
                return not text
            case [left, "=" | "==" | "!=" as operator, right]:
                return fnmatchcase(left, right) != (operator == "!=")
            case [left, operator, right] if operator in _COMPARISONS:
                with suppress(ValueError):
                    return _COMPARISONS[operator](int(left), int(right))
        return None

    def _computed(self, node: Node) -> Status:
        """A command in double parentheses. Any but a plain test or assignment leaves a doubt."""
        text = self._quoted(node, 2).strip()
        if plain := re.fullmatch(r"(\w+)\s*([-+*/]?)=(?!=)([^=,]+)", text):
            name, operator, value = plain.groups()
            formula = f"{name} {operator} ({value})" if operator else value
            self.variables[name] = [self._arithmetic(formula, node)]
            return None
        if re.search(r"\+\+|--|[^=!<>]=(?!=)", text):
            for name in re.findall(r"[A-Za-z_]\w*", text):
                self.variables[name] = [self._mark(f"it needs `{shown(node)}`")]
        return None if self.doubt(result := self._arithmetic(text, node)) else result != "0"


def _parsed(script: str) -> Node:
    script = re.sub(r"`\s*#[^`\n]*`", "", script)  # a comment within a command
    return Parser(Language(tree_sitter_bash.language())).parse(f"{script}\n\n".encode()).root_node


def _is_statement(node: Node) -> bool:
    return node.is_named and node.type != "comment"


def _negated(status: Status) -> Status:
    return None if status is None else not status


def _merged(first: list[str], second: list[str], mark: str) -> list[str]:
    """The words of both. Those outside their common start and end get the mark."""
    start = sum(takewhile(bool, map(eq, first, second)))
    end = sum(takewhile(bool, map(eq, first[start:][::-1], second[start:][::-1])))
    differing = first[start : len(first) - end] + second[start : len(second) - end]
    return first[:start] + [word + mark for word in differing if word] + first[len(first) - end :]
