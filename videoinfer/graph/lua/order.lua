-- pairs, next and tostring that depend on neither a table's history nor its address, since a
-- checkpoint holds neither. Keys come as numbers, strings, false, true, and then the rest.
local host = ...

local next, type, sort, format = next, type, table.sort, string.format
local globals, results = host.globals, host.results
local RANKS = { number = 1, string = 2, boolean = 3, table = 4, ["function"] = 4 }
local WEAK_KEYS = { __mode = "k" }

local function comes_before(a, b)
  local rank, other = RANKS[type(a)], RANKS[type(b)]
  if rank ~= other then return rank < other end
  if rank <= 2 then return a < b end
  if rank == 3 then return b and not a end
  local made, other_made = results[a], results[b]
  if made or other_made then return (made or math.huge) < (other_made or math.huge) end
  host.followed_addresses = true
  return format("%p", a) < format("%p", b)
end

local function sorted_keys(subject)
  local keys, count, is_list = {}, 0, true
  for key in next, subject do
    count = count + 1
    keys[count], is_list = key, is_list and key == count
  end
  if is_list then return keys end
  local kind = type(keys[1])
  local is_plain = RANKS[kind] <= 2
  for position = 2, count do is_plain = is_plain and type(keys[position]) == kind end
  sort(keys, not is_plain and comes_before or nil)
  return keys
end

-- How many of the keys are not after this one, which need not be among them any more.
local function position_of(keys, key)
  local low, high = 0, #keys
  while low < high do
    local middle = (low + high + 1) // 2
    if comes_before(key, keys[middle]) then high = middle - 1 else low = middle end
  end
  return low
end

-- host.walks has the keys of each table that is being walked, and at 0 the last position. Each run
-- starts without it, so it is no part of the state.
local function advance(subject, key)
  local walks = host.walks
  if not walks then
    walks = setmetatable({}, WEAK_KEYS)
    host.walks = walks
  end
  local keys, position = walks[subject], 0
  if key == nil or not keys then
    keys = sorted_keys(subject)
    walks[subject] = keys
  end
  if key ~= nil then
    position = keys[0]
    if keys[position] ~= key then position = position_of(keys, key) end
  end
  while true do
    position = position + 1
    key = keys[position]
    if key == nil then
      walks[subject] = nil
      return nil
    end
    local value = rawget(subject, key)
    if value ~= nil then
      keys[0] = position
      return key, value
    end
  end
end

local function expect_table(name, subject)
  if type(subject) ~= "table" then
    local message = "bad argument #1 to '%s' (table expected, got %s)"
    host.fail { message = format(message, name, type(subject)) }
  end
end

function globals.pairs(subject)
  expect_table("pairs", subject)
  return advance, subject, nil
end

function globals.next(subject, key)
  expect_table("next", subject)
  if key ~= nil then return advance(subject, key) end
  -- Often only the first is wanted, which needs no sorting.
  if host.walks then host.walks[subject] = nil end
  local first = next(subject)
  if first == nil then return nil end
  local kind = type(first)
  for other in next, subject, first do
    if type(other) ~= kind or RANKS[kind] > 2 then
      if comes_before(other, first) then first, kind = other, type(other) end
    elseif other < first then
      first = other
    end
  end
  return first, rawget(subject, first)
end

-- Tables and functions are numbered when they are first shown.
host.labels, host.label_count = setmetatable({}, WEAK_KEYS), 0

function host.tostring(value)
  local kind = type(value)
  if kind ~= "table" and kind ~= "function" then return tostring(value) end
  if not host.labels[value] then
    host.labels[value] = host.label_count + 1
    host.label_count = host.label_count + 1
  end
  local class = getmetatable(value)
  return format("%s: %d", class and class.__name or kind, host.labels[value])
end

globals.tostring = host.tostring
