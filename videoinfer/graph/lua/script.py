"""A script as a graph's function."""

import difflib
import inspect
import itertools
import re
from pathlib import Path
from typing import Any

from ...errors import SettingsError
from ...models import hub, settings
from ...models.settings import ModelSpec
from ...util.options import OptionError, unknown
from ...util.secret_params import without_secrets
from ..branch import Branch
from ..ops import verbs
from .rule import LuaRule
from .sandbox import (
    NEEDS_TONUMBER,
    Call,
    Function,
    LuaProgram,
    Outcome,
    Reference,
    keywords,
    type_name,
)
from .source import ScriptText, read_script
from .state import LuaMemory

BUILD_SECONDS = 2.0
_PROPERTIES = "name", "params"
_OPTIONS = ("file", *settings.Settings.__struct_fields__)


class NameFinder:
    """Knows what a script's names mean: files beside it, and its plugins' heads and callbacks."""

    def __init__(self, folder: Path, plugins: dict[str, Any]) -> None:
        self.folder = folder
        self._heads = {name: item for name, item in plugins.items() if isinstance(item, type)}
        self.callbacks = {name: item for name, item in plugins.items() if name not in self._heads}
        # Also lets a source join after the file of a loaded model has gone.
        self._found: dict[str, str] = {}

    def describe(self, options: dict[str, Any]) -> settings.ModelSpec:
        for key in options:
            if key not in _OPTIONS:
                means_file = "file" not in options and difflib.get_close_matches(key, ["file"])
                raise SettingsError(unknown("option", key, ["file"] if means_file else _OPTIONS))
        file = options.pop("file", None)
        if not isinstance(file, str) or not file:
            raise SettingsError('file must name the model, as in { file = "yolov8n.onnx" }')
        if isinstance(head := options.get("head"), str):
            heads = [*self._heads, *settings.HEADS]
            if head not in heads:
                own = ", ".join(self._heads) or "none"
                raise SettingsError(f"{unknown('head', head, heads)} (from plugins: {own})")
            options["head"] = self._heads.get(head, head)
        file = self._locate(file)
        try:
            return settings.model(file, **options)
        except SettingsError as error:
            # The script's line will take the place of the file.
            error.args = (str(error).removeprefix(f"{file}: "),)
            raise

    def _locate(self, file: str) -> str:
        if file == hub.DEFAULT_MODEL or file.startswith("hf:"):
            return file
        if file not in self._found:
            given = self.folder / file
            try:
                # A link keeps its name: the model's own name and its settings file come from it.
                path = given.parent.resolve() / given.name
                if not path.is_file():
                    raise FileNotFoundError(f"no such file: {path}{_nearest_file(path)}")
            except (OSError, ValueError, RuntimeError) as error:
                raise SettingsError(str(error)) from None
            self._found[file] = str(path)
        return self._found[file]


class _Replay:
    """Makes the calls that a script recorded. See Note [Lua records, Python replays]."""

    # Set before `graph` runs, which is the first that can add a rule.
    memory: LuaMemory

    def __init__(self, script: str, finder: NameFinder) -> None:
        self._script, self._finder = script, finder
        self._calls: list[Any] = []
        self._results: dict[int, Any] = {}
        self._rule_indices = itertools.count()

    def extend(self, outcome: Outcome, stream: Branch | None = None, lazily: bool = False) -> None:
        """`lazily` leaves each call until its result is used: a source needs few of the models."""
        first = len(self._calls) + 1
        self._calls += outcome.calls
        self._results[0] = stream
        if not lazily:
            # Before the run's own failure, which comes later in the script and may be their effect.
            for number in range(first, len(self._calls) + 1):
                self._result(number)
        if outcome.failure:
            raise SettingsError(outcome.failure)

    def _result(self, number: int) -> Any:
        if number not in self._results:
            call = Call.from_lua(self._calls[number - 1])
            origin = f"{self._script}:{call.line}"
            try:
                self._results[number] = self._make(call, origin)
            except SettingsError as error:
                params = stream.params if (stream := self._results[0]) else {}
                message = f"{without_secrets(str(error), params)}{_conversion_hint(error)}"
                if not message.startswith(f"{self._script}:"):
                    message = f"{origin}: {call.name}: {message}"
                raise SettingsError(message) from None
        return self._results[number]

    def _make(self, call: Call, origin: str) -> Any:
        if call.target is None:
            (table,) = _padded(call.arguments, ["one table of options"])
            options = {"file": table} if isinstance(table, str) else keywords(table, self._option)
            return self._finder.describe(options)
        parameters = list(inspect.signature(verbs()[call.name].create).parameters.values())[2:]
        given, first = call.arguments, parameters[0]
        if first.default is not first.empty and given and isinstance(given[0], dict | list):
            # As in `index { pad = 0.1 }`, which leaves its model out.
            given = [None, *given]
        given = _padded(given, [parameter.name for parameter in parameters])
        arguments, options = [], {}
        for parameter, value in zip(parameters, given, strict=True):
            if parameter.kind is parameter.VAR_KEYWORD:
                options = keywords(value, self._option)
            elif value is None and parameter.default is not parameter.empty:
                arguments.append(parameter.default)
            elif parameter.name == "model":
                arguments.append(self._model(value))
            else:
                arguments.append(self._callback(value, origin))
        if call.name == "video" and isinstance(options.get("font"), str):
            options["font"] = str(self._finder.folder / options["font"])
        branch = self._result(call.target)
        branch._builder.origin = lambda: origin
        # An option named like a parameter would be a TypeError.
        if options.keys() & {p.name for p in parameters[: len(arguments)]}:
            names = ", ".join(parameter.name for parameter in parameters)
            raise SettingsError(f"expected ({names}), with only options in the table")
        return getattr(branch, call.name)(*arguments, **options)

    def _option(self, value: Any) -> Any:
        if isinstance(value, Reference):
            return self._result(value.number)
        # Lua's division always gives a float, and Python's options take an int for a float.
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        return int(value) if is_whole else value

    def _model(self, value: Any) -> ModelSpec:
        if isinstance(value, str):
            return self._finder.describe({"file": value})
        model = self._option(value)
        if not isinstance(model, ModelSpec):
            given = "a stream or its objects" if isinstance(model, Branch) else type_name(value)
            raise SettingsError(f"expected a model from vi.model, got {given}")
        return model

    def _callback(self, value: Any, origin: str) -> Any:
        if isinstance(value, Function):
            return LuaRule(self.memory, next(self._rule_indices), origin)
        if not isinstance(value, str):
            raise SettingsError(f"expected a function or its name, got {type_name(value)}")
        if value not in self._finder.callbacks:
            raise SettingsError(unknown("plugin function", value, self._finder.callbacks))
        return self._finder.callbacks[value]


class LuaScript:
    """Builds each source's graph in a runtime of its own, so that sources share no state.

    The script is read now and not again. Each SettingsError starts with its name and line.
    """

    def __init__(self, path: Path, plugins: dict[str, Any]) -> None:
        self._source = read_script(path)
        self._finder = NameFinder(path.absolute().parent, plugins)
        self._start(check_models=True)

    def __call__(self, stream: Branch) -> None:
        program, replay = self._start(check_models=False)
        properties = {name: getattr(stream, name) for name in _PROPERTIES}
        replay.memory = LuaMemory(self._source, properties)
        outcome = program.build(properties, BUILD_SECONDS)
        stream._builder.reads_source |= bool(program.sandbox.host.reads_source)
        origin = stream._builder.origin
        try:
            replay.extend(outcome, stream)
        finally:
            stream._builder.origin = origin
        replay.memory.keep_if_unrepeatable(program)

    def _start(self, *, check_models: bool) -> tuple[LuaProgram, _Replay]:
        program = LuaProgram(self._source)
        replay = _Replay(self._source.name, self._finder)
        replay.extend(program.start(BUILD_SECONDS), lazily=not check_models)
        if not program.has_graph():
            raise SettingsError(_no_graph(self._source))
        return program, replay


def _padded(arguments: list[Any], names: list[str]) -> list[Any]:
    if len(arguments) > len(names):
        raise SettingsError(f"expected ({', '.join(names)}), got {len(arguments)} arguments")
    return arguments + [None] * (len(names) - len(arguments))


def _conversion_hint(error: SettingsError) -> str:
    if not (isinstance(error, OptionError) and error.needs_conversion):
        return ""
    if error.needs_conversion is bool:
        return '; text, such as a value of stream.params, needs a test such as == "true"'
    return NEEDS_TONUMBER


def _no_graph(source: ScriptText) -> str:
    attempt = re.search(r"\bfunction\s+gr\w+|\bgraph\s*=", source.text, re.IGNORECASE)
    line = source.text.count("\n", 0, attempt.start() if attempt else 0) + 1
    return f"{source.name}:{line}: the script must define `function graph(stream)`, without `local`"


def _nearest_file(path: Path) -> str:
    names = [other.name for other in path.parent.glob("*") if other.is_file()]
    near = difflib.get_close_matches(path.name, [*names, hub.DEFAULT_MODEL], n=1, cutoff=0.75)
    return f"; did you mean {near[0]!r}?" if near else ""
