-- math.random with a state that a checkpoint can reach. Like Lua's own it is xoshiro256**, and it
-- gives the same numbers.
local host = ...

local math, offered = math, host.globals.math
local below, whole = math.ult, math.tointeger
local a, b, c, d

local function step()
  local result, shifted = b * 5, b << 17
  result = (result << 7 | result >> 57) * 9
  c, d = c ~ a, d ~ b
  a, b = a ~ d, b ~ c
  c, d = c ~ shifted, d << 45 | d >> 19
  return result
end

function offered.random(...)
  local count, low, high = select("#", ...), ...
  if count == 0 then return (step() >> 11) * 0x1p-53 end
  math.random(...) -- Complains of wrong arguments in Lua's own words.
  if count == 1 then low, high = 1, low end
  low, high = whole(tonumber(low)), whole(tonumber(high))
  if count == 1 and high == 0 then return step() end
  local span = high - low
  local mask = span | span >> 1
  mask = mask | mask >> 2
  mask = mask | mask >> 4
  mask = mask | mask >> 8
  mask = mask | mask >> 16
  mask = mask | mask >> 32
  local drawn = step() & mask
  while below(span, drawn) do drawn = step() & mask end
  return low + drawn
end

-- Without a seed Lua would take one from the clock.
function offered.randomseed(first, second)
  first, second = math.randomseed(first or 0, second)
  a, b, c, d = first, 0xff, second, 0
  for _ = 1, 16 do step() end
  return first, second
end

function host.get_random() return { a, b, c, d } end

function host.set_random(state) a, b, c, d = table.unpack(state) end

offered.randomseed(0)
