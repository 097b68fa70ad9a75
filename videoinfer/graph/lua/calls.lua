-- Notes a script's calls for Python to make. See Note [Lua records, Python replays].
local host = ...

local MAX_CALLS, MAX_BYTES, MAX_DEPTH = 50000, 32 << 20, 32
local getinfo, is_text = debug.getinfo, utf8.len

-- Models and branches are empty tables, each standing for the result of one call.
host.results = setmetatable({}, { __mode = "k" })

local function copy(value, line, open, depth)
  local kind = type(value)
  -- Lua shares a string among its uses and Python does not, so the memory limit is not enough.
  host.copied = host.copied + (kind == "string" and #value or 0) + 8
  if host.copied > MAX_BYTES then
    host.fail { line = line, message = "the script passes more than 32 MiB of values" }
  elseif kind == "string" and not is_text(value) then
    host.fail { line = line, message = "a string is not valid UTF-8" }
  elseif kind ~= "table" then
    return value
  elseif host.results[value] then
    return { [host.reference_key] = host.results[value] }
  elseif open[value] then
    host.fail { line = line, message = "a table contains itself" }
  elseif depth > MAX_DEPTH then
    host.fail { line = line, message = "tables are nested more than " .. MAX_DEPTH .. " deep" }
  end
  local result = {}
  open[value] = true
  for key, item in next, value do
    if type(key) ~= "string" and math.type(key) ~= "integer" or key == host.reference_key then
      host.fail { line = line, message = "a table's keys must be names or whole numbers" }
    end
    result[copy(key, line)] = copy(item, line, open, depth + 1)
  end
  open[value] = nil
  return result
end

function host.record(line, target, name, ...)
  local calls = host.output.calls
  if #calls >= MAX_CALLS then
    host.fail { line = line, message = "the script makes more than " .. MAX_CALLS .. " calls" }
  end
  local arguments = copy({ ... }, line, {}, 0)
  calls[#calls + 1] = { line = line, target = target, name = name, arguments = arguments }
end

-- For an __index to return. `return x:f()` erases the caller's line, so the lookup's is kept.
-- Given the host, which no script holds, the function tells where it was looked up.
function host.with_line(owner, name, body)
  local looked_up = host.line()
  return function(...)
    if ... == host then return owner, name end
    return body(not getinfo(1, "t").istailcall and host.line() or looked_up, ...)
  end
end

function host.method(owner, name, body)
  return host.with_line(owner, name, function(line, self, ...)
    if self ~= owner then
      host.fail { line = line, message = "write :" .. name .. " with a colon, not ." .. name }
    end
    return body(line, ...)
  end)
end
