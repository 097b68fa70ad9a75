"""The user's own heads and callbacks, by the names under which a Lua script may use them."""

import hashlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import SettingsError
from ..models.custom import Head
from ..util.pinned_files import read_pinned
from ..util.teardown import PLUGIN_PREFIX


def gather_plugins(items: Iterable[Any]) -> dict[str, Any]:
    """Each item is a function, a subclass of `Head`, or a Python file that defines some."""
    if isinstance(items, str | os.PathLike) or callable(items):
        items = [items]
    plugins: dict[str, Any] = {}
    for item in items:
        for name, plugin in _offered_by(item).items():
            if plugins.setdefault(name, plugin) != plugin:
                raise SettingsError(
                    f"two plugins are called {name!r}, from {_home(plugins[name])} and "
                    f"{_home(plugin)}; rename one"
                )
    return plugins


def _offered_by(item: Any) -> dict[str, Any]:
    if isinstance(item, str | os.PathLike):
        module = _import(Path(item))
        return {
            name: value
            for name, value in vars(module).items()
            if not name.startswith("_")
            and _is_plugin(value)
            and value.__module__ == module.__name__
        }
    if not _is_plugin(item):
        raise SettingsError(
            f"a plugin is a Python file, a named function or a subclass of Head, not {item!r:.80}"
        )
    return {item.__name__: item}


def _is_plugin(value: Any) -> bool:
    return issubclass(value, Head) if isinstance(value, type) else inspect.isroutine(value)


def _import(path: Path) -> ModuleType:
    try:
        code = read_pinned(path)
    except OSError as error:
        raise SettingsError(f"cannot read the plugin {path}: {error.strerror}") from None
    file = str(path.resolve())
    # An unchanged file gives the same classes again, so a new graph keeps the models that use them.
    name = PLUGIN_PREFIX + hashlib.sha256(os.fsencode(file) + b"\0" + code).hexdigest()[:16]
    if name in sys.modules:
        return sys.modules[name]
    # Listed while it runs, since dataclasses look their module up.
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = file
    try:
        # Not through importlib, whose bytecode cache misses an edit made within the same second.
        exec(compile(code, file, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        del sys.modules[name]
        if not isinstance(error, Exception | SystemExit):
            raise
        raise SettingsError(f"{path}:{_line_and_cause(error, file)}") from error
    return module


def _line_and_cause(error: BaseException, file: str) -> str:
    if isinstance(error, SyntaxError) and error.filename == file:
        return f"{error.lineno or 1}: {type(error).__name__}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    line = next((frame.lineno for frame in reversed(frames) if frame.filename == file), 1)
    return f"{line}: {type(error).__name__}: {error}"


def _home(plugin: Any) -> str:
    return str(getattr(sys.modules.get(plugin.__module__), "__file__", plugin.__module__))
