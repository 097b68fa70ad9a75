-- The folder benchmark with tracking, and on request a line and a zone over its busiest part.
local detector = vi.model { file = "model.onnx" }

function graph(stream)
  local objects = stream:infer(detector):track()
  if COUNTING then
    objects:line { name = "entry", points = { { 0.5, 0.9 }, { 0.5, 0.2 } } }
    objects:zone { name = "queue", points = { { 0.5, 0.3 }, { 1, 0.3 }, { 1, 0.8 }, { 0.5, 0.8 } } }
  end
end
