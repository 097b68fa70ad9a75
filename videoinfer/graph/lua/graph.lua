-- The `vi` table and the stream, with which a script describes its graph.
local host, verbs = ...

local globals, results = host.globals, host.results
local count = 0
local Model, Branch, vi = { __name = "model" }, { __name = "stream" }, {}
host.properties = {}
host.classes = { model = Model, stream = Branch }
-- The script's functions that are rules, in the order of their nodes.
host.rules = {}

local function record(kind, line, target, name, ...)
  if host.in_rule then
    host.fail { line = line, message = name .. " cannot be called in a rule: the graph is built" }
  end
  host.record(line, target, name, ...)
  if name == "rule" and type((...)) == "function" then host.rules[#host.rules + 1] = ... end
  local result = setmetatable({}, kind)
  count = count + 1
  results[result] = count
  return result
end

local function read_only(_, key)
  local field = host.tostring(key)
  host.fail { message = "cannot set " .. field .. ": give options when you make the call" }
end

Model.__newindex, Branch.__newindex = read_only, read_only

function Model.__index()
  host.fail { message = "a model has no fields or verbs: pass it to stream:infer" }
end

function Branch.__index(branch, name)
  local properties = host.properties
  if properties[name] ~= nil then
    host.reads_source = true
    return properties[name]
  end
  if not verbs[name] then host.unknown("verb", name, { verbs, properties }) end
  return host.method(branch, name, function(line, ...)
    return record(Branch, line, results[branch], name, ...)
  end)
end

local function model(line, first, ...)
  if first == vi then host.fail { line = line, message = "write vi.model with a dot" } end
  return record(Model, line, nil, "vi.model", first, ...)
end

globals.vi = setmetatable(vi, {
  __newindex = read_only,
  __index = function(_, name)
    if name == "model" then return host.with_line(vi, name, model) end
    host.unknown("function", "vi." .. host.tostring(name), { { ["vi.model"] = true } })
  end,
})

-- Without this, `task = classify` would pass for an option that is not given. Rules keep Lua's
-- way, for `count = (count or 0) + 1`, and what is withheld reads as nil.
local assigned = {}
setmetatable(globals, {
  __newindex = function(_, name, value)
    assigned[name] = true
    rawset(globals, name, value)
  end,
  __index = function(_, name)
    if not (host.in_rule or assigned[name] or _G[name]) then host.unknown("name", name) end
  end,
})

function host.start(top_level)
  top_level()
  host.graph = rawget(globals, "graph")
end

function host.build(graph, source)
  local stream = setmetatable({}, Branch)
  host.properties, results[stream] = source, 0
  graph(stream)
end
