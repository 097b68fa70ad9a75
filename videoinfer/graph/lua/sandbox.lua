-- What a script can reach, and running its functions within a time limit.
local clock, bytecode = ...

local MAX_PRINTED_LINES, MAX_TEXT_BYTES = 1000, 2000
local getinfo, sethook, time = debug.getinfo, debug.sethook, os.time
-- Not as methods of strings: those come from the script's copy, which it may change.
local gsub, sub = string.gsub, string.sub

local output = { calls = {}, printed = {} }
local host = { output = output }
local thread, running, raised, problem
local deadline, ticks, second

-- The script's innermost line. Our own chunks are stripped, so they have no lines.
function host.line()
  if not thread then return nil end
  local level, info = 0, nil
  repeat
    info, level = getinfo(thread, level, "l"), level + 1
  until not info or info.currentline > 0
  return info and info.currentline
end

-- Scripts have no pcall, so this always ends the run.
function host.fail(description)
  problem = description
  error()
end

local function readable(text)
  text = sub(text, 1, MAX_TEXT_BYTES)
  return utf8.len(text) and text or (gsub(text, "[\128-\255]", "?"))
end

function host.unknown(kind, word, known)
  host.fail { kind = kind, word = readable(host.tostring(word)), known = known }
end

-- The clock needs the GIL, so it is read seldom. os.time notices a loop of few but slow steps.
local function watch()
  ticks = ticks + 1
  local now = time()
  if ticks % 200 == 0 or now ~= second then
    second = now
    if clock() > deadline then host.fail { late = true } end
  end
end

-- Gives whether the body ended well, and whether it left calls or printed lines to collect.
-- A coroutine keeps its stack after an error, which tells the line even when memory ran out.
function host.run(until_time, script_function, body, ...)
  running, thread, raised, problem = script_function, nil, nil, nil
  deadline, ticks, second = until_time, 0, time()
  output.calls, output.printed, host.copied, host.walks = {}, {}, 0, nil
  thread = coroutine.create(body)
  sethook(thread, watch, "", 1000)
  local ok, result = coroutine.resume(thread, script_function, ...)
  if not ok then raised = result end
  return ok, #output.calls + #output.printed > 0
end

function host.explain()
  local report = problem or {}
  report.line = report.line or thread and host.line() or getinfo(running, "S").linedefined
  if raised ~= nil and not problem then
    local is_text = type(raised) == "string" or type(raised) == "number"
    report.message = is_text and readable(tostring(raised))
      or "error was called with a " .. type(raised) .. " and no message"
  end
  thread, raised, problem = nil, nil, nil
  return report
end

local function without(library, withheld)
  local copy = {}
  for name, value in pairs(library) do
    if name ~= withheld then copy[name] = value end
  end
  return copy
end

-- Left out are ways to the outside, and ways to loop where the hook cannot end it. order.lua and
-- random.lua add versions of their own.
host.globals = {
  assert = assert, error = error, ipairs = ipairs, select = select, tonumber = tonumber,
  type = type, _VERSION = _VERSION,
  math = without(math), string = without(string, "dump"), table = without(table, "move"),
  utf8 = without(utf8),
}
getmetatable("").__index = host.globals.string

function host.globals.print(...)
  local printed = output.printed
  if #printed >= MAX_PRINTED_LINES then return end
  local words = table.pack(...)
  for i = 1, words.n do words[i] = sub(host.tostring(words[i]), 1, MAX_TEXT_BYTES) end
  local text = readable(table.concat(words, "\t"))
  printed[#printed + 1] = { host.line() or getinfo(running, "S").linedefined, text }
end

-- Lets go of all that the last run touched.
function host.forget_run()
  running, thread, raised, problem = nil, nil, nil, nil
  output.calls, host.positions, host.walks = {}, nil, nil
end

host.top_level = assert(load(bytecode, nil, "b", host.globals))
return host
