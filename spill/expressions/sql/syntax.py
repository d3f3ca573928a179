"""From SQL text to a tree without types.

General SQL parsers group `a = b IS NULL` and its like otherwise than DuckDB does, in a way that
cannot be told afterwards from the tree. So this one follows DuckDB's own table of precedence.
"""

import enum
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from spill.errors import PlanError
from spill.expressions.tree import MAX_DEPTH
from spill.text import shortened

_TOKEN = re.compile(
    r"""(?:\s+|--[^\n]*|/\*.*?\*/)*+(?:
        (?P<number>(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
      | (?P<word>[^\W\d][\w$]*)
      | (?P<string>'(?:[^']|'')*+')
      | (?P<quoted>"(?:[^"]|"")++")
      | (?P<symbol><>|!=|==|<=|>=|\|\||::|//|\*\*|<<|>>|.)
      | (?P<end>)
    )""",
    re.VERBOSE | re.DOTALL,
)
_Level = enum.IntEnum(
    "_Level", "OR AND NOT IS COMPARISON MEMBERSHIP OTHER SUM PRODUCT POWER SIGN SUFFIX"
)
_LEVELS = {
    "or": _Level.OR,
    "and": _Level.AND,
    **dict.fromkeys(["is", "isnull", "notnull"], _Level.IS),
    **dict.fromkeys(["=", "==", "<>", "!=", "<", "<=", ">", ">="], _Level.COMPARISON),
    **dict.fromkeys(["not", "between", "in", "like", "ilike"], _Level.MEMBERSHIP),
    **dict.fromkeys(["||", "&", "|", "<<", ">>"], _Level.OTHER),
    **dict.fromkeys(["+", "-"], _Level.SUM),
    **dict.fromkeys(["*", "/", "//", "%"], _Level.PRODUCT),
    **dict.fromkeys(["^", "**"], _Level.POWER),
    **dict.fromkeys(["::", "[", "."], _Level.SUFFIX),
}
_RESERVED = "select", "and", "or", "in", "when", "then", "else", "end", "as", "from", "distinct"
_TYPED_STRINGS = "date", "time", "timestamp", "timestamptz", "timestamp_ns", "datetime"
_TYPE_WORDS = "precision", "with", "without", "time", "zone"
_INTERVAL_UNIT = re.compile(r"(year|quarter|month|week|day|hour|minute|(milli|micro)?second)s?")


@dataclass(frozen=True)
class Syntax:
    kind: str
    """An operator or a keyword; or "call", "name", "field", "number", "string" or "list"."""
    parts: Sequence["Syntax"] = ()
    word: str = ""
    """The name, the literal, or the type to cast to."""
    span: slice | None = None
    depth: int = 0


class _Token(NamedTuple):
    kind: str
    text: str
    start: int
    stop: int

    @property
    def key(self) -> str:
        return self.text.lower() if self.kind in ("word", "symbol") else ""


def parse(text: str) -> Syntax:
    parser = _Parser(text)
    whole = parser.expression()
    if parser.next.kind != "end":
        parser.refuse()
    return whole


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at, self._nesting = text, 0, 0
        self._tokens = [
            _Token(kind, match[kind], *match.span(kind))
            for match in _TOKEN.finditer(text)
            for kind in [str(match.lastgroup)]
        ]

    @property
    def next(self) -> _Token:
        return self._tokens[self._at]

    def refuse(self) -> NoReturn:
        rest = shortened(self._text[self.next.start :], 40)
        problem = f"what comes at {rest!r} is not supported" if rest else "it ends too soon"
        raise PlanError(f"{shortened(self._text)!r} is not a SQL expression: {problem}")

    def expression(self, above: int = 0) -> Syntax:
        """Up to the first operator that binds no tighter than `above`."""
        self._check_depth(nesting := self._nesting + 1)
        self._nesting, start = nesting, self.next.start
        left, previous = self._operand(), None
        while (level := _LEVELS.get(self.next.key, 0)) > above:
            if level == previous == _Level.COMPARISON:
                self.refuse()
            left, previous = self._operation(left, start), level
        self._nesting -= 1
        return left

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise PlanError(f"{shortened(self._text)!r} is nested more than {MAX_DEPTH} deep")

    def _made(self, start: int, kind: str, *parts: Syntax, word: str = "") -> Syntax:
        self._check_depth(depth := 1 + max((part.depth for part in parts), default=0))
        return Syntax(kind, parts, word, slice(start, self._tokens[self._at - 1].stop), depth)

    def _take(self) -> _Token:
        if (token := self.next).kind == "end":
            self.refuse()
        self._at += 1
        return token

    def _accept(self, key: str) -> bool:
        self._at += (is_next := self.next.key == key)
        return is_next

    def _expect(self, *keys: str) -> None:
        if not all(map(self._accept, keys)):
            self.refuse()

    def _listed(self, closing: str) -> list[Syntax]:
        items = []
        while not self._accept(closing):
            items.append(self.expression())
            if self.next.key != closing:
                self._expect(",")
        return items

    def _operation(self, left: Syntax, start: int) -> Syntax:
        key = self._take().key
        match key:
            case "and" | "or":
                terms = [left, self.expression(_LEVELS[key])]
                while self._accept(key):
                    terms.append(self.expression(_LEVELS[key]))
                return self._made(start, key, *terms)
            case "not" if _LEVELS.get(self.next.key) == _Level.MEMBERSHIP:
                return self._made(start, "not", self._operation(left, start))
            case "not" | "notnull":
                self._expect(*["null"] * (key == "not"))
                return self._made(start, "not", self._made(start, "isnull", left))
            case "isnull":
                return self._made(start, key, left)
            case "is":
                is_negated = self._accept("not")
                test = self._test(left, start)
                return self._made(start, "not", test) if is_negated else test
            case "between":
                low = self.expression(_Level.MEMBERSHIP)
                self._expect("and")
                return self._made(start, key, left, low, self.expression(_Level.MEMBERSHIP))
            case "in" if self._accept("("):
                return self._made(start, key, left, *self._listed(")"))
            case "in":
                return self._made(
                    start, "call", self.expression(_Level.MEMBERSHIP), left, word="contains"
                )
            case "like" | "ilike":
                parts = [left, self.expression(_Level.MEMBERSHIP)]
                parts += [self.expression(_Level.MEMBERSHIP)] if self._accept("escape") else []
                return self._made(start, "call", *parts, word=key)
            case "::":
                return self._made(start, "cast", left, word=self._type_name())
            case "[":
                return self._subscript(left, start)
            case ".":
                return self._made(start, "field", left, word=self._name())
        return self._made(start, key, left, self.expression(_LEVELS[key]))

    def _test(self, left: Syntax, start: int) -> Syntax:
        if self._accept("null") or self._accept("unknown"):
            return self._made(start, "isnull", left)
        if self.next.key in ("true", "false"):
            return self._made(start, f"is{self._take().key}", left)
        self._expect("distinct", "from")
        return self._made(start, "distinct", left, self.expression(_Level.IS))

    def _subscript(self, left: Syntax, start: int) -> Syntax:
        first = Syntax("number", word="1") if self.next.key == ":" else self.expression()
        if self._accept("]"):
            return self._made(start, "call", left, first, word="array_extract")
        self._expect(":")
        last = Syntax("number", word="-1") if self.next.key == "]" else self.expression()
        self._expect("]")
        return self._made(start, "call", left, first, last, word="array_slice")

    def _operand(self) -> Syntax:
        if self.next.key in _RESERVED:
            self.refuse()
        kind, text, start, _ = token = self._take()
        if kind in ("number", "string"):
            return self._made(start, kind, word=_unquoted(text) if kind == "string" else text)
        match token.key:
            case "(":
                inner = self.expression()
                self._expect(")")
                return self._made(start, inner.kind, *inner.parts, word=inner.word)
            case "[":
                return self._made(start, "list", *self._listed("]"))
            case "not":
                return self._made(start, "not", self.expression(_Level.NOT))
            case "-" | "+":
                return self._signed(token, self.expression(_Level.SIGN))
            case "true" | "false" | "null":
                return self._made(start, token.key)
            case "case":
                return self._case(start)
            case "interval" if self.next.kind in ("number", "string"):
                amount = self._operand().word
                unit = self._take().key if _INTERVAL_UNIT.fullmatch(self.next.key) else ""
                return self._made(
                    start, "cast", Syntax("string", word=f"{amount} {unit}"), word="interval"
                )
            case key if key in _TYPED_STRINGS and self.next.kind == "string":
                return self._made(start, "cast", self._operand(), word=key)
        if kind == "word" and self._accept("("):
            return self._call(token)
        self._at -= 1
        return self._made(start, "name", word=self._name())

    def _signed(self, sign: _Token, operand: Syntax) -> Syntax:
        """A minus before a number is part of the literal, which then still adapts its type."""
        if sign.key == "-" and operand.kind == "number":
            number = f"-{operand.word}".removeprefix("--")
            return self._made(sign.start, "number", word=number)
        return self._made(sign.start, "negate" if sign.key == "-" else "positive", operand)

    def _call(self, name: _Token) -> Syntax:
        forms: dict[str, Callable[[_Token], Syntax]] = {
            "cast": self._cast,
            "try_cast": self._cast,
            "extract": self._extract,
        }
        if name.key in forms:
            return forms[name.key](name)
        return self._made(name.start, "call", *self._listed(")"), word=name.key)

    def _cast(self, name: _Token) -> Syntax:
        inner = self.expression()
        self._expect("as")
        target = self._type_name()
        self._expect(")")
        return self._made(name.start, name.key, inner, word=target)

    def _extract(self, name: _Token) -> Syntax:
        part = Syntax("string", word=self._take().text.strip("'"))
        self._expect("from")
        return self._made(name.start, "call", part, *self._listed(")"), word="date_part")

    def _case(self, start: int) -> Syntax:
        """Its parts are any subject, each condition and value, and the value otherwise."""
        parts = [] if self.next.key == "when" else [self.expression()]
        kind = "case of" if parts else "case"
        self._expect("when")
        while True:
            parts.append(self.expression())
            self._expect("then")
            parts.append(self.expression())
            if not self._accept("when"):
                break
        parts.append(self.expression() if self._accept("else") else Syntax("null"))
        self._expect("end")
        return self._made(start, kind, *parts)

    def _name(self) -> str:
        if self.next.kind not in ("word", "quoted"):
            self.refuse()
        token = self._take()
        return _unquoted(token.text) if token.kind == "quoted" else token.text

    def _type_name(self) -> str:
        name = self._name().lower()
        while self.next.key in _TYPE_WORDS:
            name += f" {self._take().key}"
        if self._accept("("):
            name += f"({','.join(each.word for each in self._listed(')'))})"
        while self.next.key == "[" and self._tokens[self._at + 1].key == "]":
            name += self._take().key + self._take().key
        return name


def _unquoted(text: str) -> str:
    return text[1:-1].replace(2 * text[0], text[0])
