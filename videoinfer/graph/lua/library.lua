-- Notes what a script is given, before it can change any of it. Checkpoints use these names.
local host = ...

local globals = host.globals

-- For each of the given tables, its first contents.
host.given = { [globals] = {}, [globals.vi] = {} }
for _, name in ipairs { "math", "string", "table", "utf8" } do host.given[globals[name]] = {} end
for given, contents in next, host.given do
  for name, value in next, given do contents[name] = value end
end

-- Every table and function that a script can get without making it, by name.
function host.library()
  local first = host.given[globals]
  local named = {
    ["_ENV"] = globals,
    ["ipairs()"] = ipairs {},
    ["pairs()"] = first.pairs {},
    ["utf8.codes()"] = utf8.codes "",
    ["utf8.codes(lax)"] = utf8.codes("", true),
  }
  for name, value in next, first do
    if type(value) ~= "string" then named[name] = value end
    for field, member in next, host.given[value] or {} do
      if type(member) == "function" then named[name .. "." .. field] = member end
    end
  end
  return named
end
