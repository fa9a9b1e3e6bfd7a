"""The grammar of a chat reply: a thought's opening, and then an answer or tool calls in the family's own format."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from nemo_inference.engine.grammar import GrammarCompiler
from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend import formats
from nemo_inference.frontend.arguments import Arguments, is_plain_string
from nemo_inference.frontend.constraints import MOST_WHITESPACE, WHITESPACE, Constraint, JsonSchema, json_value, literal
from nemo_inference.frontend.formats import JSON_OBJECT, CallFormat, Syntax, ThoughtFormat
from nemo_inference.frontend.reasoning import Phase
from nemo_inference.frontend.request import FunctionSpec, ToolChoice
from nemo_inference.frontend.tool_calls import call_header
from nemo_inference.tokenization.tokenizer import Tokenizer

MAX_FORCED_CALLS = 16
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_TERMINALS = [
    "TEXT: /(?s:.*)/",
    f"GAP: /{WHITESPACE}{{1,{MOST_WHITESPACE}}}/",
    r"NEWLINES: /\n{1,2}/",
    "CALL_ID: /[a-zA-Z0-9]{9}/",
]


def is_json(constraint: Constraint) -> bool:
    """Newlines may come between a thought and JSON. Before any other answer, they could be part of it."""
    return constraint.start.startswith("%json")


def binds_calls(choice: ToolChoice) -> bool:
    """Whether tools need a grammar even where the reply is free to be any text."""
    return bool(choice.functions) and (choice.parallel is False or any(it.strict for it in choice.functions))


@dataclass(frozen=True)
class ReplyGrammar:
    tokenizer: Tokenizer
    calls: CallFormat
    thought: ThoughtFormat
    phase: Phase  # in which the reply begins

    def constraint(self, choice: ToolChoice, answer: Constraint | None) -> Constraint | None:
        """`answer` constrains a reply that calls none of the functions."""
        if choice.functions and not (choice.required or answer):
            return self._text_with_calls(choice) if binds_calls(choice) else None
        padding = "" if self.phase is Phase.ANSWER else "NEWLINES? "
        fields, bodies, rules = [], [], [*_TERMINALS]
        if answer and not choice.required:
            if not choice.functions and self.phase is Phase.ANSWER and not self.thought.answer:
                return answer
            fields, bodies = [answer.field], [(f"{self._lark(self.thought.answer)} answer", is_json(answer))]
            rules += [f"answer: {answer.start}", answer.rules]
        if choice.functions:
            # A small model that may call again does so until its tokens run out, so several calls must be asked for.
            bodies.append((self._sequence(f"{{0,{MAX_FORCED_CALLS - 1}}}" if choice.parallel else ""), True))
            fields, rules = [*fields, "tools"], rules + self._call_rules(choice.functions, choice.required, False)
        if not fields:
            return None
        opening = self._lark(self.thought.open) if self.phase is Phase.START else ""
        leads = {is_padded: opening + " " + padding * is_padded for is_padded in (False, True)}
        starts = (f"({leads[pad]})? {body}" if leads[pad].strip() else body for body, pad in bodies)
        return Constraint(" or ".join(fields), " | ".join(starts), "\n".join(rules))

    def _text_with_calls(self, choice: ToolChoice) -> Constraint:
        """Any text, in which whatever opens like a call must go on as one."""
        parallel, format = choice.parallel is not False, self.calls
        is_text = "<[" not in self._lark(format.header)
        if is_text:
            openers = formats.JSON_OPENERS if format is JSON_OBJECT else formats.pieces(format.begin + format.end)
            loose = "".join(f" | TEXT {it}" for it in map(self._lark, openers) if it.startswith("<["))
            footer = f"GAP? {self._lark(format.footer)}" if format.syntax is not Syntax.XML else ""
            one = f"({loose[3:]})* " * bool(loose) + f"(call {footer} | TEXT)"
            body = f"(call{loose})* TEXT" if parallel else one
        elif header := self._lark(self.thought.answer):
            body = f"{header} TEXT | {self._sequence('')}"
        else:
            body = f"TEXT | TEXT {self._sequence('*' if parallel else '')}"
        opening = self._lark(self.thought.open)  # as text, it is part of TEXT
        start = f"({opening})? ({body})" if self.phase is Phase.START and "<[" in opening else body
        return Constraint("tools", start, "\n".join([*_TERMINALS, *self._call_rules(choice.functions, False, is_text)]))

    def _sequence(self, repeats: str) -> str:
        format, lark = self.calls, self._lark
        call = "call" if format.syntax is Syntax.XML else f"call {lark(format.footer)}"
        more = f"({lark(format.separator)} {call}){repeats}" if repeats and format.separator is not None else ""
        return f"{lark(format.begin)} {call} {more} {lark(format.end)}"

    def _call_rules(self, functions: Sequence[FunctionSpec], enforce_all: bool, after_text: bool) -> list[str]:
        """`call` runs from a header to the end of its arguments. A lazy rule ends at its first match."""
        rules, calls = list[str](), list[str]()
        for n, function in enumerate(functions):
            header = self._lark(self.calls.header, function.name)
            if after_text and self.calls is JSON_OBJECT:
                expression = call_header(function.name.replace(".", r"\."))
                rules, header = [*rules, f"header_{n}[lazy]: TEXT /{expression}/"], f"header_{n} GAP?"
            elif after_text:
                name = literal(self.calls.header.replace("NAME", function.name).strip())
                rules, header = [*rules, f"header_{n}[lazy]: TEXT {name}"], f"header_{n} GAP?"
            rules += self._arguments(f"arguments_{n}", function, enforce_all or function.strict)
            calls.append(f"{header} arguments_{n}")
        return [*rules, "call: " + " | ".join(calls)]

    def _arguments(self, rule: str, function: FunctionSpec, is_enforced: bool) -> list[str]:
        """Gemma's are enforced as JSON. XML's include the footer, which ends them."""
        syntax, footer = self.calls.syntax, self._lark(self.calls.footer)
        if not is_enforced and syntax is Syntax.XML:
            return [f"{rule}[lazy]: TEXT {literal(self.calls.footer)}"]
        if not is_enforced and syntax is Syntax.GEMMA and (quote := self._lark(formats.GEMMA_QUOTE)).startswith("<["):
            return [f"{rule}: TEXT ({quote} TEXT)*"]
        schema = _parameters(function) if is_enforced else {"type": "object"}
        whole = json_value("tools", schema, function.strict)  # which also refuses a schema that is wrong as a whole
        if syntax is not Syntax.XML:
            return [f"{rule}: {whole}"]
        return _xml_rules(rule, schema, function.strict, footer) or [f'{rule}: {whole} "\\n" {footer}']

    def _lark(self, declaration: str, name: str = "") -> str:
        parts: list[str] = []
        for piece in formats.pieces(declaration):
            id = self.tokenizer.special_id(piece)
            if id is None and not piece.isascii():  # llguidance takes DeepSeek's added tokens for special ones
                id = self.tokenizer.added_id(piece)
            part = "CALL_ID" if piece == "ID" else f"<[{id}]>" if id is not None else ""
            text = literal(name if piece == "NAME" else piece)
            if not part and parts and parts[-1].startswith('"'):
                parts[-1] = parts[-1][:-1] + text[1:]
            else:
                parts.append(part or text)
        return " ".join(parts)


def _xml_rules(rule: str, schema: JsonSchema, strict: bool, footer: str) -> list[str]:
    """The parameters in the schema's order. None for a schema that says more than what its properties are."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if schema.keys() - _PLAIN_KEYWORDS != {"additionalProperties"} or schema["additionalProperties"] is not False:
        return []
    if not (isinstance(properties, dict) and isinstance(required, list)) or set(map(str, required)) - set(properties):
        return []
    if any(not isinstance(it, dict) or not key.isidentifier() for key, it in properties.items()):
        return []
    if json.dumps(schema).count('"$ref": "#') != json.dumps(schema).count('"$ref": "#/$defs/'):
        return []
    rules, sequence, end = [], [], literal("\n</parameter>\n")
    for n, (key, value) in enumerate(properties.items()):
        if not is_plain_string(value):
            alone = value | {"$defs": schema["$defs"]} if "$defs" in schema else value
            rules.append(f"{rule}_{n}: {json_value('tools', alone, strict)} {end}")
        elif "enum" in value:
            rules.append(f"{rule}_{n}: " + " | ".join(literal(f"{it}\n</parameter>\n") for it in value["enum"]))
        else:
            rules += [f'{rule}_{n}: {rule}_{n}_text "\\n"', f'{rule}_{n}_text[lazy]: TEXT "</parameter>"']
        opening = literal(f"<parameter={key}>\n")
        sequence.append(f"({opening} {rule}_{n})" + "?" * (key not in required))
    return [*rules, f"{rule}: {' '.join(sequence)} {footer}"]


def fits(grammars: GrammarCompiler, tokenizer: Tokenizer, function: FunctionSpec, arguments: Arguments) -> bool:
    """Whether the function's grammar would have allowed these arguments, put in the order of its properties."""
    schema = _parameters(function)
    ordered = {key: arguments[key] for key in schema.get("properties", ()) if key in arguments} | arguments
    grammar = grammars.compile("tools", Constraint("tools", f"/ ?/ {json_value('tools', schema, True)}").lark())
    return any(grammar.is_complete([id]) for id in tokenizer.encode(json.dumps(ordered, ensure_ascii=False)))


def _parameters(function: FunctionSpec) -> JsonSchema:
    """A function takes no argument that it does not list, unless its schema says more about that."""
    schema: JsonSchema = {"type": "object"} | (function.parameters or {"properties": {}})
    with suppress(KeyError, TypeError):  # llguidance will say what is wrong with such a schema
        if schema.keys() <= _PLAIN_KEYWORDS and set(schema.get("required", [])) <= set(schema["properties"]):
            schema["additionalProperties"] = False
    if schema["type"] != "object":
        raise InvalidRequestError("tools", f"the parameters of {function.name} must have the type object")
    return schema
