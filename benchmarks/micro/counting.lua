-- The folder benchmark with tracking. Files with "counted" in their names also get a line and a zone
-- over the busiest part.
local detector = vi.model { file = "model.onnx" }

function graph(stream)
  local objects = stream:infer(detector):track()
  if stream.name:match "counted" then
    objects:line { name = "entry", points = { { 0.5, 0.9 }, { 0.5, 0.2 } } }
    objects:zone { name = "queue", points = { { 0.5, 0.3 }, { 1, 0.3 }, { 1, 0.8 }, { 0.5, 0.8 } } }
  end
  if stream.params.video then stream:video() end
end
