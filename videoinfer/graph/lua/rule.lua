-- The methods of the frame and the objects that a rule is given. Gives the body of a rule's run.
local host = ...

local function tag(self, name, label, score)
  if type(name) == "string" then self.attributes[name] = { label = label, score = score or 1.0 } end
end

-- Each method shows its effect to the rest of the rule; Python then makes the real call.
local function class(methods, optional)
  return {
    __index = function(self, name)
      if optional[name] then return nil end
      if not methods[name] then host.unknown("field", name, { self, methods, optional }) end
      return host.method(self, name, function(line, ...)
        if not host.positions[self] then
          host.fail { line = line, message = name .. " cannot change an earlier call's frame" }
        end
        host.record(line, host.positions[self], name, ...)
        methods[name](self, ...)
      end)
    end,
  }
end

local Frame = class({ tag = tag, emit = function() end }, {})
local Object = class(
  { tag = tag, drop = function(self) self.dropped = true end },
  { track_id = true, keypoints = true, obb = true, speed_kmh = true, dropped = true }
)

host.classes.frame, host.classes.object = Frame, Object

return function(rule, frame)
  local positions = { [setmetatable(frame, Frame)] = 0 }
  host.in_rule, host.positions = true, positions
  for position, object in ipairs(frame.objects) do
    positions[setmetatable(object, Object)] = position
  end
  rule(frame)
end
