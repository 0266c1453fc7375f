"""Answers that are numbers or formulas. A candidate is always a whole expression, never a number inside one."""

import re
import unicodedata
from fractions import Fraction
from functools import cache

from insidellms_probes.graders.dates import MONTH
from insidellms_probes.graders.extraction import AnswerType
from insidellms_probes.graders.normalization import BOX_END, BOX_START
from insidellms_probes.graders.parsed_reply import Mention, ParsedReply
from insidellms_probes.graders.quantities import (
    DIGITS,
    QUANTITY,
    Quantity,
    add_subunit,
    are_quantities_equal,
    have_different_dimensions,
    parse_quantity,
)
from insidellms_probes.graders.symbolic import are_formulas_equivalent

_IDIOMS = {"half a dozen": "6", "a dozen": "12", "half": "1/2", "a half": "1/2", "a third": "1/3"}
_IDIOMS |= {"a quarter": "1/4", "none": "0"}
_HAN_NUMERAL = "[零〇一二两三四五六七八九十百千万]{1,20}"
_MAY_HAVE_CANDIDATE = re.compile(rf"(?i)[\d\\√π∞{BOX_START}]|half|dozen|third|quarter|none|{_HAN_NUMERAL}")
_SHORT_WORDS = "a[mnst]|b[ey]|[dgnst]o|[hmw]e|i[fnst]|my|o[fknr]|u[ps]"
_VARIABLE = re.compile(
    r"(?<![\\a-zA-Z])(?!sqrt|sin|cos|tan|log|ln|pi)[a-zA-Z]|(?<=\d)[<>≤≥]|^[<>≤≥]|±|\\[pm][pm]\b|\\[lg][et]q?\b"
)
_MATH_SYMBOL = re.compile(r"[-\d\\√∞^_!+*×÷±<>≤≥(a-zα-ω]")
_ARITHMETIC = re.compile(r"(?!\d+-\d+$)[-\d.,$%() ]*+[-+*×÷/x:][-+*×÷/x:\d.,$%() ]*|.* - .*")
_LABEL = re.compile(
    r"(?:\b(?:step|part|case|question|problem|method|base|times|twice|half of|(?:divided|multiplied) by)"
    r"|\bis (?:over|under)|(?:more|less|fewer|greater) than|\w ?[+*×÷/]) ?\(?$",
    re.I,
)
_BOUND_BEFORE = re.compile(r"(?:\bat (?:least|most)|(?:^|\b(?:is|are) )(?:up to|over|under)) $", re.I)
_BOUND_AFTER = re.compile(r" or (?:more|less|fewer)\b")
_ASKS_FOR_BOUND = re.compile(
    r"\b(?:least|most|m(?:in|ax)(?:im\w+)?|(?:few|small|low|larg|great|high|bigg|long|short)est|limit|bound|up to"
    r"|need\w*|requir\w+|must|should|can|could|enough|ha(?:ve|s) to)\b",
    re.I,
)
_ASKS_FOR_RATIO = re.compile(r"\b(?:probability|chances?|likel\w+|fraction|proportion)\b", re.I)
_LIST_NUMBER = re.compile(r"^\d{1,2}[.)] \S", re.M)
_DAY_OF_MONTH = re.compile(rf"{MONTH} (\d\d?)\b|\b(\d\d?)(?:st|nd|rd|th)? {MONTH}")
_AMBIGUOUS_NUMERAL = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL_COMMA_LANGUAGE = re.compile(
    r"\d ?€|\b(?:wie|viele?|ist|sind|und|der|das|kostet|betragt|antwort|cuant[oa]s?|cual|cuesta|respuesta|combien"
    r"|quel(?:le)?|reponse|quant[oaie]s?|risposta|resposta|custa|sono|hoeveel|antwoord|het|berapa|adalah)\b",
    re.I,
)


@cache
def _compile_expression_pattern(is_formula: bool, is_list: bool) -> re.Pattern[str]:
    """Return the pattern of a maximal run of operands and operators, or of the whole content of a box."""
    variable = (
        r"(?<![a-zA-Z])(?<![a-z]')(?:(?:sqrt|sin|cos|tan|log|exp|ln)(?![a-z])(?: (?=[\d(]))?"
        rf"|(?!(?i:{_SHORT_WORDS})\b|I |[aA] [a-z\d]{{2}})[a-zA-Zα-ω]{{1,2}}(?![a-zA-Z']|\.[a-z]))"
    )
    operand = (
        rf"(?:[-+±(\[{{|$€£¥₹₩]|\\\{{|(?<=[±$€£]) ){{0,8}}(?:{DIGITS}|\\[a-zA-Z]++(?: (?=[\d{{(]))?"
        rf"|[√∛π∞]|{variable})"
        r"(?:[)\]}!%°|]|\\\}){0,8}+"
    )
    comma = ", ?" if is_list else r", ?(?=[^(\[\n]{0,40}?[)\]}])(?<![\d)], (?=\d+ [a-z]{2}))"
    # Units may follow operands, as in "3 apples + 4 apples". "6 L/100 km" is one quantity.
    joiner = (
        rf" ?[-+*×·÷/^_±<>≤≥∪=≈] ?| x (?=[$\d])|{comma}|:(?=\d)| (?:and )?(?=\d{{1,3}}/\d)| (?=[\\√π])"
        r"|(?:[ /][a-z]{1,15}){1,2}\)? (?:[-+*×÷/x] (?=[^=\n]{1,60}=)|= )"
        r"| [a-zA-Z]{1,15}(?:/[a-z]{1,4})?(?: ?[+×÷] ?| [*x] | ?/ ?(?!100 ?[a-z]))(?=\$?\d)| choose (?=\d)"
        r"| (?P<unit>[a-z]{1,15}) - (?=[\d.]{1,20} (?P=unit)\b)"
    )
    joiner += "| " * is_formula
    content = rf"[^{BOX_END}]" if is_formula else rf"(?:(?!(?<![\\{{a-zA-Z])[a-zA-Z]{{2}})[^{BOX_END}])"
    return re.compile(
        r"(?!(?<=[a-z])[a-z ])(?:"  # Nothing starts inside a word, which is the cheapest test.
        rf"(?<={BOX_START}){content}{{1,500}}+(?={BOX_END})"
        rf"|(?i:\b(?:half a dozen|a dozen|(?:a )?half(?![ -]\w)|a (?:third|quarter)(?![ -]\w)|none(?! of))\b)"
        rf"|(?:^|(?<=[是为為は有:])){_HAN_NUMERAL}(?![共样些定般起种下])"
        rf"|(?<![a-zA-Z\d^_])(?<![a-zA-Z]-)(?<!\^\{{)(?:(?<![\w=-])[<>≤≥] ?)?"
        rf"(?!(?<=[\w)%]|\.)\.|(?<=[)%])-){operand}(?:(?:{joiner})?{operand})*+)"
    )


class MathAnswer(AnswerType):
    """`expected` and the value of each candidate are a Quantity, or else the text of a formula."""

    is_numeric = True

    def find_candidates(self, parsed: ParsedReply) -> list[Mention]:
        text, is_formula = parsed.text, isinstance(self.expected, str)
        if not is_formula and not _MAY_HAVE_CANDIDATE.search(text):
            return []
        label_offsets = [match.start() for match in _LIST_NUMBER.finditer(text)]
        excluded = set(label_offsets if len(label_offsets) > 1 else ())
        dates = list(_DAY_OF_MONTH.finditer(text))
        if dates and not re.search(r"\b(?:day|date)\b", parsed.question):
            excluded |= {match.start(match.lastindex or 0) for match in dates}
        pattern = _compile_expression_pattern(is_formula, is_formula and "," in self.expected)
        candidates: list[Mention] = []
        end = 0
        for match in parsed.find_matches(pattern):
            if match.end() > end and match.start() not in excluded:
                mention = self._parse_expression(parsed, match)
                end = mention.end
                if candidates and (compound := _merge_quantities(parsed, candidates[-1], mention)):
                    candidates[-1] = compound
                elif self._is_result(parsed, mention) and not parsed.is_negated(mention):
                    candidates.append(mention)
        return candidates

    def _parse_expression(self, parsed: ParsedReply, match: re.Match[str]) -> Mention:
        """Return the mention of `match`. The value of an equation is its last side, unless the reference is one."""
        text, (start, end) = parsed.text, match.span() if match[0].isdigit() else _strip_brackets(match)
        if value := _IDIOMS.get(match[0].lower()) or (
            not match[0].isascii() and _parse_han_numeral(match[0])
        ):
            return Mention(start, end, Quantity(Fraction(value)))
        is_formula = isinstance(self.expected, str)
        formula = text[start:end].partition("≈")[0].strip() if is_formula else text[start:end]
        if is_formula and re.search("[=<>]", self.expected):
            return Mention(start, end, formula)
        sides = list(re.finditer(r"[^=≈ ][^=≈]*", formula))
        for side in sides[:-3:-1] if sides and _ARITHMETIC.fullmatch(sides[-1][0]) else sides[-1:]:
            number = QUANTITY.match(text, start + side.start())
            is_whole = number and not _MATH_SYMBOL.search(text, number.end(), start + side.end())
            if number and is_whole and (quantity := self._parse_number(parsed, number)):
                return Mention(start, max(end, number.end()), quantity)
        return Mention(start, end, sides[-1][0].strip(" .") if sides else "")

    def _parse_number(self, parsed: ParsedReply, number: re.Match[str]) -> Quantity | None:
        # "How many dozen?" asks for the 2 of "2 dozen".
        if (scale := number["scale"]) and re.search(rf"\b(?:many|in) {scale}(?!\w[a-z])", parsed.question):
            number = QUANTITY.match(parsed.text, number.start(), number.start("scale")) or number
        # Models often keep English notation in other languages, so the reference's precision decides on 1.250.
        expects_decimals = isinstance(self.expected, Quantity) and self.expected.decimals == 3
        is_ambiguous = (
            bool(_AMBIGUOUS_NUMERAL.fullmatch(number["digits"]))
            and ("," in number["digits"]) == expects_decimals
        )
        return parse_quantity(
            number,
            is_ambiguous
            and bool(_DECIMAL_COMMA_LANGUAGE.search(parsed.question[-300:] + parsed.text[-300:])),
        )

    def _is_result(self, parsed: ParsedReply, mention: Mention) -> bool:
        """Return whether `mention` can be an answer, as opposed to a label, a bound or a step of a calculation."""
        before, value = parsed.get_text_before(mention.start, 30), mention.value
        if isinstance(value, str) and not before.endswith(BOX_START):
            has_variable = _VARIABLE.search(value)
            if not re.search(r"[\d√π∞=+^/*{]| - |pi\b|\\infty", value):
                return False
            if _ARITHMETIC.fullmatch(value) and not (has_variable or re.search(r"[\\√π]", value)):
                return parsed.is_declared(mention)
            if has_variable and not isinstance(self.expected, str):
                return parsed.is_declared(mention) or before.endswith(("is ", "are ", "be "))
        if (_BOUND_BEFORE.search(before) or _BOUND_AFTER.match(parsed.text, mention.end)) and parsed.question:
            return bool(
                _ASKS_FOR_BOUND.search(f"{parsed.last_question_sentence} {_BOUND_BEFORE.sub('', before)}")
            )
        is_equation = "=" in parsed.text[mention.start : mention.end]
        return not (before.endswith(("Let ", " let ")) if is_equation else _LABEL.search(before))

    def are_compatible(self, first: Quantity | str, second: Quantity | str) -> bool:
        if isinstance(first, Quantity) and isinstance(second, Quantity):  # 100 °C and 212 °F are compatible.
            return have_different_dimensions(first, second) or are_quantities_equal(first, second)
        return first == second

    def compare(self, actual: Quantity | str, parsed: ParsedReply) -> bool | None:
        expected = self.expected
        if isinstance(expected, Quantity):
            if isinstance(actual, Quantity):
                return are_quantities_equal(expected, actual)
            is_sequence = re.search(r"^[\d.,:' ]++(?:-[\d.,]+)?$|, |^\(.*,", actual)
            if is_sequence or _VARIABLE.search(actual.replace(" x ", " ")):
                return False
            actual = actual.replace(" x ", "×")
        elif _compact_formula(str(actual)) == _compact_formula(expected):
            return True
        # The expression in "Expand (x+1)^2" is equivalent to the answer, so a copy of it is rejected.
        compact = _compact_formula(str(actual))
        if isinstance(actual, str) and len(compact) > 2 and compact in _compact_formula(parsed.question):
            return False
        return are_formulas_equivalent(str(expected), str(actual))


def _merge_quantities(parsed: ParsedReply, first: Mention, second: Mention) -> Mention | None:
    """Return the one mention that `first` and `second` form in "5 feet 6 inches" or "1 in 6", or None."""
    if not (isinstance(first.value, Quantity) and isinstance(second.value, Quantity)):
        return None
    gap, total = parsed.text[first.end : second.start], None
    if gap in ("", " ", " and "):
        total = add_subunit(first.value, second.value)
    elif (
        gap in (" in ", " out of ")
        and second.value.value
        and _ASKS_FOR_RATIO.search(parsed.last_question_sentence)
    ):
        total = Quantity(first.value.value / second.value.value)
    return Mention(first.start, second.end, total) if total else None


def _compact_formula(formula: str) -> str:
    return re.sub(r"[\s$]|(?<=\^)\{(\w)\}|(?<=\\)[dt](?=frac)", r"\1", formula).replace("*", "×")


def _strip_brackets(match: re.Match[str]) -> tuple[int, int]:
    """Return the span of `match` without the brackets that belong to the surrounding text."""
    formula = match[0].strip()
    start = match.start() + match[0].index(formula)
    surplus = sum(map(formula.count, "([{")) - sum(map(formula.count, ")]}"))
    opening = min(max(surplus, 0), len(formula) - len(formula.lstrip("([{")))
    closing = min(max(-surplus, 0), len(formula) - len(formula.rstrip(")]}")))
    if re.fullmatch(r"[(\[](?:[^()\[\],]+|\$[\d,.]+)[)\]]", formula):
        opening = closing = 1
    return start + opening, start + len(formula) - closing


def _parse_han_numeral(text: str) -> str | None:
    if not re.fullmatch(_HAN_NUMERAL, text):
        return None
    total = digits = 0
    for value in (2 if character == "两" else int(unicodedata.numeric(character)) for character in text):
        if value < 10:
            digits = 10 * digits + value
        else:
            total, digits = (total + digits) * value if value == 10_000 else total + (digits or 1) * value, 0
    return str(total + digits)
