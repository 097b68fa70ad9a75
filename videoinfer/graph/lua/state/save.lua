-- Gives a function that lists all that a script can reach. This is a stored format.
--
-- `items` has four entries for each thing that is more than a plain value: its kind, a detail, the
-- number that tostring gave it or 0, and how many pairs it has. `values` has the keys and values of
-- each item's pairs in turn. There, nil and a number stand for that item, or with 0 for nil.
--
--   kind            detail                                    pairs
--   table           0                                         its contents
--   frame, object   0                                         its contents
--   model, stream   the number of the call that gave it
--   library         its name in library.lua                   what the script changed in it
--   function        see Note [Closures by number]             each upvalue's name and variable
--   variable        0                                         1 and its value
--   method          the item it was looked up in, ":", name
--   string          its bytes, as characters from 0 to 255
--
-- Item 1 is a table of `rules`, `params`, `random`, `label_count` and `library`.
local host = ...

local MAX_PLAIN_STRING_BYTES = 40
local next, type, getmetatable, is_text, gsub = next, type, getmetatable, utf8.len, string.gsub
local getinfo, getupvalue, upvalueid = debug.getinfo, debug.getupvalue, debug.upvalueid

local names, kinds, widened = {}, {}, {}
for name, value in next, host.library() do names[value] = name end
for kind, class in next, host.classes do kinds[class] = kind end
for byte = 128, 255 do widened[string.char(byte)] = utf8.char(byte) end

local function list(root)
  local found, numbers, found_count = { root }, { [root] = 1 }, 1
  local items, values, size = {}, {}, 0
  local variables, labels = {}, host.labels

  local function number_of(value)
    local number = numbers[value]
    if not number then
      number = found_count + 1
      found[number], numbers[value], found_count = value, number, number
    end
    return number
  end

  local function put(value)
    local kind = type(value)
    if
      kind == "number"
      or kind == "boolean"
      or kind == "string" and #value <= MAX_PLAIN_STRING_BYTES and is_text(value)
    then
      size = size + 1
      values[size] = value
    else
      size = size + 2
      values[size] = value == nil and 0 or number_of(value)
    end
  end

  local function put_changes(given, first)
    local count = 0
    for key, value in next, given do
      -- A float may equal an integer.
      if value ~= first[key] or math.type(value) ~= math.type(first[key]) then
        count = count + 1
        put(key)
        put(value)
      end
    end
    for key in next, first do
      if rawget(given, key) == nil then
        count = count + 1
        put(key)
        put(nil)
      end
    end
    return count
  end

  local function describe_function(subject)
    local info = getinfo(subject, "Su")
    if info.what == "C" then
      error("it keeps an iterator from string.gmatch; keep a table of the matches instead", 0)
    elseif info.source ~= "=script" then
      local owner, name = subject(host)
      return "method", number_of(owner) .. ":" .. name, 0
    end
    for index = 1, info.nups do
      local name, value = getupvalue(subject, index)
      local variable = upvalueid(subject, index)
      variables[variable] = value
      put(name)
      put(variable)
    end
    return "function", info.lastlinedefined, info.nups
  end

  local function describe(subject)
    local kind = type(subject)
    if names[subject] then
      local first = host.given[subject]
      return "library", names[subject], first and put_changes(subject, first) or 0
    elseif kind == "table" then
      local count = 0
      for key, value in next, subject do
        count = count + 1
        put(key)
        put(value)
      end
      return kinds[getmetatable(subject)] or "table", host.results[subject] or 0, count
    elseif kind == "string" then
      return "string", gsub(subject, "[\128-\255]", widened), 0
    elseif kind == "function" then
      return describe_function(subject)
    end
    put(1)
    put(variables[subject])
    return "variable", 0, 1
  end

  local number = 0
  while number < found_count do
    number = number + 1
    local subject, at = found[number], 4 * number
    local kind, detail, count = describe(subject)
    items[at - 3], items[at - 2] = kind, detail
    items[at - 1], items[at] = labels[subject] or 0, count
  end
  return items, values
end

return function()
  -- A script can get at these again, whether or not it holds them now.
  local library = {}
  for value, name in next, names do
    if host.given[value] or host.labels[value] then library[name] = value end
  end
  return list {
    rules = host.rules,
    params = host.properties.params,
    random = host.get_random(),
    label_count = host.label_count,
    library = library,
  }
end
