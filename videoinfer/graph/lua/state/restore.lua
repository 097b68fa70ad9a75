-- Puts what save.lua listed in the place of a script's state. No code comes from the checkpoint:
-- see Note [Closures by number].
local host, saved = ...

local ARRAY_SLOT_BYTES, HASH_SLOT_BYTES = 9, 24
local items, values = saved.items, saved.values
local gsub, match, number_type = string.gsub, string.match, math.type
local getupvalue, upvaluejoin = debug.getupvalue, debug.upvaluejoin

local library, made, makers, narrowed = host.library(), {}, {}, {}
for number, bytecode in next, saved.makers do makers[number] = assert(load(bytecode, nil, "b")) end
for byte = 128, 255 do narrowed[utf8.char(byte)] = string.char(byte) end

local function expect(value, what)
  if value == nil or value == false then error("it has an unknown " .. what, 0) end
  return value
end

local position = 0

local function skip()
  position = position + 1
  local value = values[position]
  if value == nil then
    position = position + 1
    expect(values[position], "value")
  end
  return value
end

local function take()
  local value = skip()
  if value ~= nil or values[position] == 0 then return value end
  return expect(made[values[position]], "item")
end

local function hash_bytes(count)
  local slots = math.min(count, 1)
  while slots < count do slots = slots * 2 end
  return slots * HASH_SLOT_BYTES
end

-- The smallest table with room for the keys, so that it is no larger than the one that was saved.
local function new_table(indices, count)
  table.sort(indices)
  local best, array_size, hash_size = hash_bytes(count), 0, count
  for taken, index in ipairs(indices) do
    if index > best // ARRAY_SLOT_BYTES then break end
    local bytes = index * ARRAY_SLOT_BYTES + hash_bytes(count - taken)
    if bytes < best then best, array_size, hash_size = bytes, index, count - taken end
  end
  return table.create(array_size, hash_size)
end

local function create(kind, detail, count)
  local indices = {}
  for _ = 1, count do
    local key = skip()
    if number_type(key) == "integer" and key > 0 then indices[#indices + 1] = key end
    skip()
  end
  if kind == "library" then
    return expect(library[detail], "library name")
  elseif kind == "string" then
    return (gsub(detail, "[\194\195].", narrowed))
  elseif kind == "function" then
    return expect(makers[detail], "function")()
  elseif kind == "variable" then
    local variable
    return function() return variable end
  elseif kind ~= "method" then
    local class = kind ~= "table" and expect(host.classes[kind], "kind of item") or nil
    local result = setmetatable(new_table(indices, count), class)
    if kind == "model" or kind == "stream" then host.results[result] = detail end
    return result
  end
end

local function look_up(detail)
  local number, name = match(detail, "^(%d+):(.*)")
  local owner = made[tonumber(number)]
  return getmetatable(owner).__index(owner, name)
end

local function fill_function(subject, count)
  local variables = {}
  for _ = 1, count do
    local name = take()
    variables[name] = take()
  end
  for index = 1, debug.getinfo(subject, "u").nups do
    upvaluejoin(subject, index, expect(variables[getupvalue(subject, index)], "upvalue"), 1)
  end
end

local function fill(kind, subject, count)
  if kind == "function" then return fill_function(subject, count) end
  for _ = 1, count do
    local key, value = take(), take()
    if kind == "variable" then
      debug.setupvalue(subject, 1, value)
    else
      rawset(subject, key, value)
    end
  end
end

host.forget_run()
host.in_rule, host.labels = true, setmetatable({}, getmetatable(host.labels))
for given, first in next, host.given do
  for key in next, given do rawset(given, key, nil) end
  for key, value in next, first do rawset(given, key, value) end
end

local item_count = #items // 4
for number = 1, item_count do
  made[number] = create(items[4 * number - 3], items[4 * number - 2], items[4 * number])
end
for number = 1, item_count do
  if items[4 * number - 3] == "method" then made[number] = look_up(items[4 * number - 2]) end
end
position = 0
for number = 1, item_count do
  local label = items[4 * number - 1]
  if label ~= 0 then host.labels[made[number]] = label end
  fill(items[4 * number - 3], made[number], items[4 * number])
end

local root = made[1]
expect(#root.rules == #host.rules, "number of rules")
host.rules, host.properties.params, host.label_count = root.rules, root.params, root.label_count
host.set_random(root.random)
