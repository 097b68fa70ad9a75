"""Graphs and rules written in Lua. docs/reference/lua.md is the reference.

Note [Lua records, Python replays]
    lupa aborts the process if Lua's memory limit is reached while it moves a table or a string
    between the languages. So nothing but a clock reading crosses while a script runs. Verbs and
    rule methods only note their line and a copy of their arguments; afterwards, with the limit
    lifted, Python makes the real calls. It also means that a script never holds a Python object.
"""

from .script import LuaScript

__all__ = ["LuaScript"]
